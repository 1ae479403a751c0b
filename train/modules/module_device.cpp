#include <mutex>
#include <optional>
#include <unordered_map>

#include <torch/nn/module.h>

#include <tensorcall/agent/calls/client.h>
#include <tensorcall/train/modules/module_device.h>

namespace tensorcall::detail {
namespace {

/// Keeps a module alive, and meanwhile remembers its device, which a module itself does not.
class PlacedModule {
 public:
  PlacedModule(std::shared_ptr<void> holder, const torch::nn::Module& module, c10::Device device)
      : holder_(std::move(holder)), module_(&module) {
    const std::scoped_lock lock(table().mutex);
    table().devices.emplace(module_, device);
  }
  PlacedModule(const PlacedModule&) = delete;
  PlacedModule& operator=(const PlacedModule&) = delete;

  ~PlacedModule() {
    const std::scoped_lock lock(table().mutex);
    table().devices.erase(module_);
  }

  static c10::Device device_of(const torch::nn::Module& module) {
    const std::scoped_lock lock(table().mutex);
    const auto found = table().devices.find(&module);
    return found == table().devices.end() ? c10::kCPU : found->second;
  }

 private:
  struct Table {
    std::mutex mutex;
    std::unordered_map<const torch::nn::Module*, c10::Device> devices;
  };

  static Table& table() {
    static auto& instance = *new Table;
    return instance;
  }

  std::shared_ptr<void> holder_;
  const torch::nn::Module* module_;
};

std::optional<c10::Device> device_of_first_weight(const torch::nn::Module& module) {
  for (const auto& weights : {module.parameters(false), module.buffers(false)}) {
    if (!weights.empty()) {
      return weights.front().device();
    }
  }
  for (const auto& child : module.children()) {
    if (const auto device = device_of_first_weight(*child)) {
      return device;
    }
  }
  return std::nullopt;
}

}  // namespace

Value place_module(Value holder, torch::nn::Module& module, c10::Device device) {
  if (device.is_cpu()) {
    return holder;
  }
  device = with_index(device);
  scope_agent()->client().devices().use(device);
  module.to(device);
  void* const object = holder.object.get();
  const auto placed = std::make_shared<PlacedModule>(std::move(holder.object), module, device);
  return {std::shared_ptr<void>(placed, object), holder.type};
}

c10::Device device_of(const torch::nn::Module& module) {
  if (devices_in_use().empty()) {
    return c10::kCPU;
  }
  const auto device = device_of_first_weight(module);
  return device ? *device : PlacedModule::device_of(module);
}

}  // namespace tensorcall::detail
