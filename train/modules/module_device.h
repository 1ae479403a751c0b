#pragma once

#include <c10/core/Device.h>

#include <tensorcall/agent/runtime/value.h>

namespace torch::nn {
class Module;
}

namespace tensorcall::detail {

/// Moves the module that `holder` holds, and returns what is to hold it from now on. Throws a
/// UsageError if this worker lacks the device.
Value place_module(Value holder, torch::nn::Module& module, c10::Device device);

/// Where its weights are or, if it has none, where it was placed.
c10::Device device_of(const torch::nn::Module& module);

}  // namespace tensorcall::detail
