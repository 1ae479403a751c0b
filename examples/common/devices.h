#pragma once

#include <string>

#include <c10/core/Device.h>

#include <tensorcall/wire/devices.h>

namespace examples {

/// Which device each rank computes on, as --device says. By default that is the CPU.
class Devices {
 public:
  Devices() = default;
  /// "cuda" gives rank r the GPU r modulo their count, and "cuda:1" gives every rank that one.
  /// Throws unless this host has such a device. Other hosts are taken to have as many.
  explicit Devices(const std::string& text);

  [[nodiscard]] c10::Device of(int rank) const;

  /// For `Options::set_device_map`: sends tensors from the caller's device to the callee's.
  [[nodiscard]] tensorcall::DeviceMap map(int caller, int callee) const;

 private:
  c10::Device chosen_ = c10::kCPU;
  int count_ = 1;
};

}  // namespace examples
