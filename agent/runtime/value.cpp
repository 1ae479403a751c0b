#include <ATen/core/Tensor.h>

#include <tensorcall/agent/runtime/value.h>

namespace tensorcall::detail {

Fence fence_on_devices(const Value& value) noexcept {
  if (!value.object) {
    return {};
  }
  if (value.type->encode != nullptr) {
    try {
      std::vector<c10::Storage> storages;
      Writer search;
      const Writer::Collector collect = [&](const at::Tensor& tensor) {
        add_device_storages(tensor, storages);
      };
      search.only_collect(collect);
      value.type->encode(search, value.object.get());
      return Fence({}, storages);
    } catch (...) {  // NOLINT(bugprone-empty-catch): it cannot be seen into, then.
    }
  }
  return Fence::everywhere();
}

Value deep_copy(const Value& value, Decoder decode, const Limits& limits) {
  std::vector<at::Tensor> tensors;
  Writer out(limits);
  const Writer::Collector collect = [&](const at::Tensor& tensor) {
    tensors.push_back(tensor.defined() ? tensor.clone() : tensor);
  };
  out.only_collect(collect);
  value.type->encode(out, value.object.get());

  Attachments references = std::move(out.attachments());
  Reader in(std::move(out).take(), limits);
  in.attachments() = std::move(references);
  in.supply(std::move(tensors));
  return decode(in);
}

}  // namespace tensorcall::detail
