#pragma once

// Between the values of single calls and those of their batch.

#include <vector>

#include <tensorcall/agent/batcher.h>

namespace tensorcall::detail {

/// Makes the first call's arguments those of the whole batch, and returns them.
Value stack_arguments(const BatchFunction& function, const std::vector<Value>& calls);
/// Throws a UsageError unless each of the result's tensors has a row for each call.
std::vector<Value> split_result(const BatchFunction& function, const Value& result, size_t calls);

}  // namespace tensorcall::detail
