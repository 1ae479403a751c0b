#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include <c10/core/Device.h>
#include <c10/util/ArrayRef.h>

// The accelerators of this process. All of it goes through c10, so it holds for any type of device.

namespace tensorcall::detail {

/// Throws a UsageError unless the text names a device.
c10::Device parse_device(const std::string& text);
/// The one spelling of a device: "cuda" is "cuda:0", and "cpu:0" is "cpu".
c10::Device with_index(c10::Device device);
/// Whether it runs its work on streams, unlike the CPU and the meta device.
bool is_accelerator_type(c10::DeviceType type);
inline bool is_accelerator(c10::Device device) {
  return !device.is_cpu() && is_accelerator_type(device.type());
}

/// A device as it travels: its type in the low byte, and its index in the high one.
uint16_t code_of(c10::Device device);
/// Throws a ProtocolError unless it is the CPU or an accelerator, be it absent.
c10::Device device_of_code(uint16_t code);

/// Starts the device, and counts it as in use from now on. Throws a UsageError if it is absent.
void use_device(c10::Device device);

/// Null until there is one. Each list stays valid for ever.
extern std::atomic<const std::vector<c10::Device>*> used_devices;

/// The accelerators whose streams the library keeps in order. With none it does no such work.
inline c10::ArrayRef<c10::Device> devices_in_use() {
  const auto* devices = used_devices.load(std::memory_order_acquire);
  return devices == nullptr ? c10::ArrayRef<c10::Device>() : *devices;
}
bool is_in_use(c10::Device device);

}  // namespace tensorcall::detail
