#pragma once

// Writes format version 2, which is safetensors, and opens every version. A fault is a
// std::runtime_error that gives the cause, and leaves naming the file to the caller.

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/train/checkpoint/checkpoint.h>
#include <tensorcall/train/files/safetensors.h>

namespace tensorcall::detail {

std::shared_ptr<const CheckpointReader> open_checkpoint(const std::filesystem::path& path);

/// Whatever happens, `path` holds what it held before until `commit` returns. One thread may use it
/// at a time.
class CheckpointWriter {
 public:
  /// `tensors` are all those that `contents` refers to.
  CheckpointWriter(const std::filesystem::path& path, const Checkpoint& contents,
                   std::vector<TensorInfo> tensors);

  /// Takes each tensor once, in any order.
  void write(const std::string& name, const at::Tensor& tensor);
  void commit();

 private:
  std::map<std::string, int64_t> rows_;
  at::Tensor checksums_;
  std::unique_ptr<SafetensorsWriter> file_;
};

}  // namespace tensorcall::detail
