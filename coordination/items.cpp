#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/items.h>

namespace tensorcall {
namespace detail {

ReceivedBatch::ReceivedBatch(FutureState& reply, const FunctionInfo& operation, Rank sender)
    : fence_(fence_after(reply.value())),
      limits_(&reply.agent()->coordinator().messenger().limits()),
      operation_(&operation.name),
      sender_(&reply.agent()->coordinator().members().name(sender)) {
  items_ = std::move(reply.value().as<Batch>().items);
}

EncodedValue ReceivedBatch::take(Decoder decode, bool in_inference_mode) {
  return {open_bundle(std::move(items_[next_++]), *limits_, fence_), decode, operation_, sender_,
          in_inference_mode};
}

}  // namespace detail

void Codec<detail::Batch>::encode(Writer& out, const detail::Batch& batch) {
  const detail::Lending before = out.set_lending(detail::Lending::OwnedMemory);
  out.write_size(batch.items.size());
  for (const detail::Bundle& item : batch.items) {
    detail::write_bundle(out, item);
  }
  out.set_lending(before);
}

detail::Batch Codec<detail::Batch>::decode(Reader& in) {
  detail::Batch batch;
  for (size_t count = in.read_count(); count > 0; --count) {
    batch.items.push_back(in.read<detail::Bundle>());
  }
  return batch;
}

}  // namespace tensorcall
