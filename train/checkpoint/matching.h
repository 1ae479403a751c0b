#pragma once

// Decides whether a checkpoint's weights are a model's. They correspond by their order, and their
// names show where that would be wrong. A misfit is a std::runtime_error that gives the cause.

#include <vector>

#include <tensorcall/train/checkpoint/checkpoint.h>

namespace tensorcall::detail {

/// `model` needs only its modules, and the names and modules of its parameters.
void match_parameters(const Checkpoint& saved, const Checkpoint& model);

/// Returns what to load into each of the model's buffers. It returns nothing if no parameter of the
/// checkpoint came from a module, as in format version 1.
std::vector<SavedWeight> match_buffers(const Checkpoint& saved, const Checkpoint& model);

}  // namespace tensorcall::detail
