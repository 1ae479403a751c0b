#pragma once

#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/rref/handle.h>

namespace tensorcall::detail {

/// A value of any type that can be sent, with its tensors and references kept apart from its other
/// bytes. So compiled code can store it, cut it into micro-batches, and follow its gradients.
struct Bundle {
  Bytes body;
  std::vector<at::Tensor> tensors;
  /// The body names these by their places. The list may start with null handles, so that the
  /// bundles of one call do not use the same places.
  std::vector<RefHandlePtr> references;
};

/// Bundles what `write` writes. Its references get the places from `first_reference` on. A tensor
/// that does not own its memory is copied, since a codec may have made it over a local variable.
Bundle make_bundle(c10::function_ref<void(Writer&)> write, size_t first_reference = 0,
                   const Limits& limits = {});
/// Returns a bundle that reads as these do, one after the other.
Bundle join_bundles(std::vector<Bundle> bundles);
/// `fence` comes after the devices' work on the bundle's tensors.
Reader open_bundle(Bundle bundle, const Limits& limits = {}, Fence fence = {});

/// This does what the codec does, except that a tensor whose device has no map is an error.
void write_bundle(Writer& out, const Bundle& bundle);

}  // namespace tensorcall::detail

template <>
struct tensorcall::Codec<tensorcall::detail::Bundle> {
  static constexpr std::string_view name = "bundle";
  static void encode(Writer& out, const detail::Bundle& bundle);
  static detail::Bundle decode(Reader& in);
};
