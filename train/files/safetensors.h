#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <tensorcall/train/files/tensor_info.h>

// Reads and writes safetensors, the format of Hugging Face's weights. None of this needs a running
// worker. A file that is damaged, or cannot be read or written, is an Error that names the file and
// the cause. A mistake of the caller's is a UsageError.
//
// Every dtype but the quantized ones comes back as it was written. Where the format has no name for
// one, other programs see a complex number as a last dimension of 2, and the rest as unsigned
// integers.

namespace tensorcall {

/// Tensors by name, in the type that a module's `named_parameters()` returns.
using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// The text that a file holds beside its tensors. Keys and values must be UTF-8.
using SafetensorsMetadata = std::map<std::string, std::string>;

/// Reads a file's header at once, and each tensor only when it is asked for. The files stay open,
/// so a writer that replaces them does not disturb it. Any number of threads may use it at a time.
class SafetensorsReader {
 public:
  /// `path` is a safetensors file, an index of shards (a name that ends in ".json"), or a folder
  /// that holds "model.safetensors" or else "model.safetensors.index.json". Every header is checked
  /// against the size of its file, and an index against its shards.
  explicit SafetensorsReader(const std::filesystem::path& path);

  /// In the order of the header. Shards follow each other in the order of their names.
  const std::vector<TensorInfo>& tensors() const;
  /// Null if there is no such tensor.
  const TensorInfo* find(const std::string& name) const;
  /// If shards give one key different values, the first shard's counts.
  const SafetensorsMetadata& metadata() const;

  /// Returns a new contiguous tensor on the CPU.
  at::Tensor read(const std::string& name) const;

 private:
  struct Files;
  std::shared_ptr<const Files> files_;
};

/// Writes a file one tensor at a time, so that they need not all be in memory. `path` keeps what it
/// held until `commit` returns, whatever happens. One thread may use it at a time.
class SafetensorsWriter {
 public:
  /// Declares all that the file will hold. The header may take up to 100,000,000 bytes.
  SafetensorsWriter(const std::filesystem::path& path, const std::vector<TensorInfo>& tensors,
                    const SafetensorsMetadata& metadata = {});
  SafetensorsWriter(SafetensorsWriter&&) noexcept;
  SafetensorsWriter& operator=(SafetensorsWriter&&) noexcept;
  /// Removes what was written, unless it was committed.
  ~SafetensorsWriter();

  /// Writes one of the declared tensors. They may come in any order, each once. The tensor must be
  /// dense, and is copied first only if it is not contiguous or not on the CPU.
  void write(const std::string& name, const at::Tensor& tensor);
  /// Syncs the file and puts it in the place of `path`. Every tensor must have been written.
  void commit();

 private:
  struct Draft;
  std::unique_ptr<Draft> draft_;
};

/// Reads every tensor of a file, an index or a folder, as `SafetensorsReader` finds them.
StateDict read_safetensors(const std::filesystem::path& path);

/// Writes one file. Tensors that share memory are each written in full.
void write_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                       const SafetensorsMetadata& metadata = {});

/// Writes the weights of a Hugging Face model folder, which is created if it is missing. They go
/// into "model.safetensors" if they fit in `max_shard_bytes`, and else into shards with an index. A
/// larger tensor gets a shard of its own. The folder's earlier weights stay whole until the new
/// ones are, and are then removed.
void write_sharded_safetensors(const std::filesystem::path& folder, const StateDict& tensors,
                               uint64_t max_shard_bytes = 5'000'000'000);

}  // namespace tensorcall
