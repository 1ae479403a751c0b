#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/train/files/tensor_bytes.h>

// The JSON of safetensors: a file's header, and an index of shards. A file is the size of its
// header in 8 little-endian bytes, the header, and then the tensors' data with no gaps. Bad text is
// a std::runtime_error with the cause alone, and bad arguments are a UsageError.

namespace tensorcall::detail {

inline constexpr uint64_t kHeaderSizeBytes = 8;
/// The format's own limit on a header. An index gets the same one.
inline constexpr uint64_t kMaxSafetensorsJson = 100'000'000;

struct SafetensorsEntry {
  TensorInfo info;
  /// Where the data lies, counted from the end of the header.
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct SafetensorsHeader {
  std::vector<SafetensorsEntry> entries;
  std::map<std::string, std::string> metadata;
};

/// Returns the header's text. The files that people mistake for safetensors are named as such.
std::string read_safetensors_header(const InputFile& file);
/// Checks that the tensors cover exactly the `data_size` bytes that follow the header.
SafetensorsHeader parse_safetensors_header(std::string_view text, uint64_t data_size);

/// Gives each tensor a place at which its elements are aligned. The entries keep their order.
std::vector<SafetensorsEntry> lay_out_safetensors(const std::vector<TensorInfo>& tensors);
/// The text is padded to a multiple of 8 bytes.
std::string encode_safetensors_header(const SafetensorsHeader& header);

/// The file name of each tensor's shard, by the tensor's name.
using ShardIndex = std::map<std::string, std::string>;

/// Checks that every shard lies in or under the folder of the index.
ShardIndex parse_shard_index(std::string_view text);
std::string encode_shard_index(const ShardIndex& index, uint64_t total_size);

}  // namespace tensorcall::detail
