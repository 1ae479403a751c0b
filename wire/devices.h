#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include <c10/core/Device.h>
#include <c10/util/ArrayRef.h>

namespace tensorcall {

/// A device of a caller, and the callee's device that stands for it. Give devices, their names, or
/// the indices of two GPUs. A name with no index means the first of its type.
struct DevicePair {
  DevicePair(c10::Device on_caller, c10::Device on_callee);
  DevicePair(const std::string& on_caller, const std::string& on_callee);
  DevicePair(int gpu_on_caller, int gpu_on_callee);

  c10::Device from;
  c10::Device to;

  friend bool operator==(const DevicePair&, const DevicePair&) = default;
};

/// Where the tensors of a call go, as in `{{"cuda:0", "cuda:1"}, {"cuda:1", "cpu"}}`. The CPU
/// stands for the CPU unless a pair says otherwise.
using DeviceMap = std::vector<DevicePair>;

// What follows goes through c10, so it holds for any type of device.
namespace detail {

/// Throws a UsageError unless the text names a device.
c10::Device parse_device(const std::string& text);
/// Returns the one spelling of a device: "cuda" is "cuda:0", and "cpu:0" is "cpu".
c10::Device with_index(c10::Device device);
/// An accelerator runs its work on streams, unlike the CPU and the meta device.
bool is_accelerator_type(c10::DeviceType type);
inline bool is_accelerator(c10::Device device) {
  return !device.is_cpu() && is_accelerator_type(device.type());
}

/// Encodes a device for the wire, with its type in the low byte, and its index in the high one.
uint16_t code_of(c10::Device device);
/// Throws a ProtocolError unless the code names the CPU or an accelerator, present or not.
c10::Device device_of_code(uint16_t code);

/// Starts the device, and counts it as in use from now on. Throws a UsageError if it is absent.
void use_device(c10::Device device);

/// This is null until a device is in use. Each list that it has pointed to stays valid for ever.
extern std::atomic<const std::vector<c10::Device>*> used_devices;

/// Returns the accelerators whose streams the library keeps in order. With none, that is free.
inline c10::ArrayRef<c10::Device> devices_in_use() {
  const auto* devices = used_devices.load(std::memory_order_acquire);
  return devices == nullptr ? c10::ArrayRef<c10::Device>() : *devices;
}
bool is_in_use(c10::Device device);

}  // namespace detail
}  // namespace tensorcall
