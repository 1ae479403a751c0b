#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/devices.h>

namespace tensorcall {

DevicePair::DevicePair(c10::Device on_caller, c10::Device on_callee)
    : from(detail::with_index(on_caller)), to(detail::with_index(on_callee)) {}

DevicePair::DevicePair(const std::string& on_caller, const std::string& on_callee)
    : DevicePair(detail::parse_device(on_caller), detail::parse_device(on_callee)) {}

DevicePair::DevicePair(int gpu_on_caller, int gpu_on_callee)
    : DevicePair("cuda:" + std::to_string(gpu_on_caller), "cuda:" + std::to_string(gpu_on_callee)) {
}

namespace detail {
namespace {

void start_device(c10::Device device) {
  const auto refuse = [&](const std::string& cause) {
    return UsageError("this worker cannot use the device " + device.str() + ": " + cause);
  };
  if (!is_accelerator(device)) {
    throw refuse("it is not an accelerator");
  }
  if (!c10::impl::hasDeviceGuardImpl(device.type())) {
    throw refuse("its libtorch was built without that type of device");
  }
  if (const c10::DeviceIndex count = c10::impl::getDeviceGuardImpl(device.type())->deviceCount();
      device.index() >= count) {
    throw refuse("it has " + (count == 0 ? "none" : std::to_string(count)) + " of that type");
  }
  try {
    at::empty({1}, device);
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    throw refuse(cause.substr(0, cause.find('\n')));
  }
}

}  // namespace

constinit std::atomic<const std::vector<c10::Device>*> used_devices = nullptr;

c10::Device parse_device(const std::string& text) {
  try {
    return {text};
  } catch (const std::exception&) {
    throw UsageError("\"" + text + R"(" is not a device, such as "cpu" or "cuda:0")");
  }
}

c10::Device with_index(c10::Device device) {
  return device.is_cpu()
             ? c10::Device(c10::kCPU)
             : c10::Device(device.type(), std::max<c10::DeviceIndex>(device.index(), 0));
}

bool is_accelerator_type(c10::DeviceType type) {
  return at::isAccelerator(type);
}

uint16_t code_of(c10::Device device) {
  return static_cast<uint8_t>(device.type()) | static_cast<uint8_t>(device.index()) << 8U;
}

c10::Device device_of_code(uint16_t code) {
  const auto device_type = static_cast<c10::DeviceType>(code & 0xffU);
  const auto index = static_cast<c10::DeviceIndex>(code >> 8U);
  if (code == code_of(c10::kCPU)) {
    return c10::kCPU;
  }
  if (!is_accelerator_type(device_type) || index < 0) {
    throw ProtocolError("bad message: it names a device that cannot be");
  }
  return {device_type, index};
}

bool is_in_use(c10::Device device) {
  return std::ranges::count(devices_in_use(), device) != 0;
}

void use_device(c10::Device device) {
  device = with_index(device);
  if (device.is_cpu() || is_in_use(device)) {
    return;
  }
  start_device(device);
  static constinit std::mutex mutex;
  static auto& lists = *new std::list<std::vector<c10::Device>>;
  if (const std::scoped_lock lock(mutex); !is_in_use(device)) {
    auto& longer = lists.emplace_back(devices_in_use().vec());
    longer.push_back(device);
    used_devices.store(&longer, std::memory_order_release);
  }
}

}  // namespace detail
}  // namespace tensorcall
