#include <mutex>
#include <unordered_map>

#include <torch/nn/module.h>

#include <tensorcall/train/modules/module_tensors.h>

namespace tensorcall::detail {
namespace {

/// The value behind a reference to a module's tensor. The reference sees only the tensor, so a
/// table leads from the tensor's address back to this.
class ListedTensor {
 public:
  ListedTensor(at::Tensor tensor, TensorOrigin origin)
      : tensor_(std::move(tensor)), origin_(std::move(origin)) {
    const std::scoped_lock lock(table().mutex);
    table().origins.emplace(&tensor_, &origin_);
  }
  ListedTensor(const ListedTensor&) = delete;
  ListedTensor& operator=(const ListedTensor&) = delete;

  ~ListedTensor() {
    const std::scoped_lock lock(table().mutex);
    table().origins.erase(&tensor_);
  }

  static Value make(at::Tensor tensor, TensorOrigin origin) {
    const auto listed = std::make_shared<ListedTensor>(std::move(tensor), std::move(origin));
    return {std::shared_ptr<void>(listed, &listed->tensor_), &value_type<at::Tensor>()};
  }

  static std::optional<TensorOrigin> find(const at::Tensor* tensor) {
    const std::scoped_lock lock(table().mutex);
    const auto found = table().origins.find(tensor);
    return found == table().origins.end() ? std::nullopt : std::optional(*found->second);
  }

 private:
  struct Table {
    std::mutex mutex;
    std::unordered_map<const at::Tensor*, const TensorOrigin*> origins;
  };

  static Table& table() {
    static auto& instance = *new Table;
    return instance;
  }

  at::Tensor tensor_;
  const TensorOrigin origin_;
};

}  // namespace

std::optional<TensorOrigin> origin_of(const RRef<at::Tensor>& tensor) {
  return ListedTensor::find(&tensor.local_value());
}

NamedTensorRefs make_tensor_refs(const torch::nn::Module& module, std::vector<ModuleLink> model,
                                 uint64_t place, ModuleTensors which, bool recurse) {
  const RefHandlePtr whole = model.at(place).weights.local_value().module();
  const auto shared = std::make_shared<const std::vector<ModuleLink>>(std::move(model));
  NamedTensorRefs refs;
  for (const auto& item : which == ModuleTensors::Buffers ? module.named_buffers(recurse)
                                                          : module.named_parameters(recurse)) {
    if (const auto role = tie_role_of(item.value());
        which == ModuleTensors::Parameters && role && role->is_copy) {
      continue;
    }
    refs.emplace_back(
        item.key(),
        make_part_ref(whole, ListedTensor::make(item.value(), {shared, place, item.key()})));
  }
  return refs;
}

}  // namespace tensorcall::detail
