#pragma once

#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/handle.h>

namespace tensorcall::detail {

/// A value of any type that can be sent, with its tensors and references kept apart from its other
/// bytes. So compiled code can cut it into micro-batches, join it, and follow its gradients.
struct Bundle {
  Bytes body;
  std::vector<at::Tensor> tensors;
  /// The body names these by their places. The list may start with null handles, so that the
  /// bundles of one call do not use the same places.
  std::vector<RefHandlePtr> references;
};

/// Bundles what `write` writes. Its references get the places from `first_reference` on.
Bundle make_bundle(c10::function_ref<void(Writer&)> write, size_t first_reference);
/// Returns what `read` makes of the bundles, which it sees as one message.
Outcome read_bundles(std::vector<Bundle> bundles, c10::function_ref<Outcome(Reader&)> read);

}  // namespace tensorcall::detail

template <>
struct tensorcall::Codec<tensorcall::detail::Bundle> {
  static constexpr std::string_view name = "bundle";
  static void encode(Writer& out, const detail::Bundle& bundle);
  static detail::Bundle decode(Reader& in);
};
