#pragma once

// A checkpoint and its file, whose format docs/training.md lays down. It shares no encoding with
// libtorch or with messages, so that neither can change it.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/base/error.h>

namespace tensorcall {

/// A checkpoint cannot be written or read, or does not fit the optimizer. No weight has changed.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

namespace detail {

struct SavedParameter {
  at::Tensor weight;
  /// What the optimizer keeps for it.
  std::map<std::string, at::Tensor> state;
};

struct Checkpoint {
  /// The C++ name of its options.
  std::string optimizer;
  int64_t steps = 0;
  /// If `set_learning_rate` was called.
  std::optional<double> learning_rate;
  std::vector<SavedParameter> parameters;
};

// Both throw a std::runtime_error that gives the cause, and leave naming the file to the caller.

/// Whatever happens, `path` holds either all of the checkpoint or what it held before.
void write_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint);
Checkpoint read_checkpoint(const std::filesystem::path& path);

}  // namespace detail
}  // namespace tensorcall
