#pragma once

#include <string>
#include <vector>

#include <c10/core/Device.h>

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

}  // namespace tensorcall
