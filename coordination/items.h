#pragma once

// The values of streams and queues travel as bundles, so the worker that stores or batches them
// needs no code for their type, and may be of the other language.

#include <vector>

#include <tensorcall/rref/bundle.h>

namespace tensorcall::detail {

/// A value on its way into a queue. Its tensors are still the caller's.
struct Item {
  Bundle bundle;
};

/// Values on their way out of a stream or a queue. Nobody changes their tensors, which so are sent
/// without a copy.
struct Batch {
  std::vector<Bundle> items;
};

/// The values of a reply, each of which can become that of a future. They are decoded only when
/// they are read, so the thread that receives may use this. One thread at a time may.
class ReceivedBatch {
 public:
  ReceivedBatch() = default;
  /// Throws the error of `reply`, which is a done future of a Batch. `operation` names the values
  /// in errors, and must live for ever.
  ReceivedBatch(FutureState& reply, const FunctionInfo& operation, Rank sender);

  bool empty() const { return next_ == items_.size(); }
  /// The batch must not be empty for these two.
  const Bundle& back() const { return items_.back(); }
  EncodedValue take(Decoder decode, bool in_inference_mode);

 private:
  std::vector<Bundle> items_;
  size_t next_ = 0;
  Fence fence_;
  const Limits* limits_ = nullptr;
  const std::string* operation_ = nullptr;
  const std::string* sender_ = nullptr;
};

}  // namespace tensorcall::detail

template <>
struct tensorcall::Codec<tensorcall::detail::Item> {
  static constexpr std::string_view name = "item";
  static void encode(Writer& out, const detail::Item& item) {
    detail::write_bundle(out, item.bundle);
  }
  static detail::Item decode(Reader& in) { return {in.read<detail::Bundle>()}; }
};

template <>
struct tensorcall::Codec<tensorcall::detail::Batch> {
  static constexpr std::string_view name = "batch";
  static void encode(Writer& out, const detail::Batch& batch);
  static detail::Batch decode(Reader& in);
};
