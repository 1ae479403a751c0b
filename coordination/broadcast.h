#pragma once

#include <memory>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/calls/call.h>

namespace tensorcall::detail {

/// Calls the function on each target. `write` writes the arguments, once for all callees that have
/// the same device map. If a target does not exist or `write` throws, nothing is sent.
std::vector<FuturePtr> broadcast(const std::shared_ptr<Runtime>& agent,
                                 const std::vector<Target>& targets, const FunctionInfo& function,
                                 Decoder decode, c10::function_ref<void(Writer&)> write);

}  // namespace tensorcall::detail
