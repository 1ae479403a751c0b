#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/base/whole_file.h>
#include <tensorcall/train/files/safetensors.h>
#include <tensorcall/train/files/safetensors_format.h>

namespace tensorcall {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

namespace fs = std::filesystem;
using detail::kHeaderSizeBytes;
using detail::quoted_name;

constexpr const char* kSingleWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";
/// From this size on, a writer looks for the drafts that killed writers have left.
constexpr uint64_t kLargeSafetensorsFile = 1 << 20;

/// Runs `work`, and adds the file's name to a bare cause that it throws.
template <class Work>
auto on_safetensors_file(const char* verb, const fs::path& path, Work work) {
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw Error(std::string("cannot ") + verb + " \"" + printable(path.string()) +
                "\": " + printable(error.what()));
  }
}

detail::ShardIndex read_shard_index(const fs::path& path) {
  const detail::InputFile file(path);
  if (file.size() > detail::kMaxSafetensorsJson) {
    throw std::runtime_error("it is over 100,000,000 bytes, which is too large for an index");
  }
  std::string text(file.size(), '\0');
  file.read(0, text);
  return detail::parse_shard_index(text);
}

std::set<std::string> shards_in(const detail::ShardIndex& index) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index) {
    shards.insert(shard);
  }
  return shards;
}

/// The single file wins over an index, as it does in `transformers`.
fs::path weights_in_folder(const fs::path& folder) {
  for (const char* name : {kSingleWeightsFile, kShardIndexFile}) {
    if (fs::exists(fs::symlink_status(folder / name))) {
      return folder / name;
    }
  }
  throw std::runtime_error(std::string("it is a folder with neither ") + kSingleWeightsFile +
                           " nor " + kShardIndexFile);
}

TensorInfo describe_dense(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != c10::kStrided || tensor.is_nested() ||
      tensor.is_meta()) {
    throw UsageError("the tensor " + quoted_name(name) +
                     " is not a dense tensor with data, and safetensors holds no others");
  }
  return detail::info_of(name, tensor);
}

std::vector<TensorInfo> describe_dense(const StateDict& tensors) {
  std::vector<TensorInfo> described;
  for (const auto& item : tensors) {
    described.push_back(describe_dense(item.key(), item.value()));
  }
  return described;
}

/// Cuts the tensors, in their order, into as few shards as keep to the limit.
std::vector<StateDict> cut_into_shards(const StateDict& tensors, uint64_t max_shard_bytes) {
  std::vector<StateDict> shards(1);
  uint64_t filled = 0;
  for (const auto& item : tensors) {
    const uint64_t size = item.value().nbytes();
    if (!shards.back().is_empty() && filled + size > max_shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().insert(item.key(), item.value());
    filled += size;
  }
  return shards;
}

/// Returns the usual names, with a suffix if the folder's index still needs files of those names.
std::vector<std::string> name_shards(size_t count, const std::set<std::string>& in_use) {
  const auto padded = [](size_t number) {
    const std::string digits = std::to_string(number);
    return std::string(5 - std::min<size_t>(digits.size(), 5), '0') + digits;
  };
  for (int attempt = 0;; ++attempt) {
    std::vector<std::string> names;
    for (size_t number = 1; number <= count; ++number) {
      names.push_back("model-" + padded(number) + "-of-" + padded(count) +
                      (attempt == 0 ? "" : "-" + std::to_string(attempt)) + ".safetensors");
    }
    if (std::ranges::none_of(names, [&](const auto& name) { return in_use.contains(name); })) {
      return names;
    }
  }
}

/// The shards that the folder's index lists beside itself. A missing or damaged index lists none.
std::set<std::string> shards_in_folder(const fs::path& folder) try {
  std::set<std::string> shards = shards_in(read_shard_index(folder / kShardIndexFile));
  std::erase_if(shards, [](const fs::path& shard) {
    return shard.has_parent_path() || shard.extension() != ".safetensors" ||
           shard == kSingleWeightsFile;
  });
  return shards;
} catch (const std::runtime_error&) {
  return {};
}

/// `transformers` wants to be told which framework's conventions the tensors follow.
void write_model_file(const fs::path& path, const StateDict& tensors) {
  write_safetensors(path, tensors, {{"format", "pt"}});
}

void write_shards_and_index(const fs::path& folder, const std::vector<StateDict>& shards,
                            const std::vector<std::string>& names) {
  size_t written = 0;
  try {
    detail::ShardIndex index;
    uint64_t total_size = 0;
    for (; written < shards.size(); ++written) {
      write_model_file(folder / names[written], shards[written]);
      for (const auto& item : shards[written]) {
        index.emplace(item.key(), names[written]);
        total_size += item.value().nbytes();
      }
    }
    detail::replace_whole_file(folder / kShardIndexFile,
                               detail::encode_shard_index(index, total_size));
  } catch (...) {
    for (const std::string& name : std::span(names).first(written)) {
      std::error_code ignored;
      fs::remove(folder / name, ignored);
    }
    throw;
  }
}

}  // namespace

struct SafetensorsReader::Files {
  struct Shard {
    fs::path path;
    detail::InputFile file;
  };
  struct Place {
    /// These are positions in `tensors` and `shards`.
    size_t tensor;
    size_t shard;
    uint64_t offset;
  };

  explicit Files(const fs::path& given)
      : path(fs::is_directory(given) ? weights_in_folder(given) : given) {
    if (path.extension() == ".json") {
      on_safetensors_file("read", path, [&] { add_indexed_shards(); });
    } else {
      add(path);
    }
  }

  void add(const fs::path& shard) {
    on_safetensors_file("read", shard, [&] {
      detail::InputFile file(shard);
      const std::string text = read_safetensors_header(file);
      const uint64_t start = kHeaderSizeBytes + text.size();
      auto header = detail::parse_safetensors_header(text, file.size() - start);
      for (detail::SafetensorsEntry& entry : header.entries) {
        places[entry.info.name] = {tensors.size(), shards.size(), start + entry.offset};
        tensors.push_back(std::move(entry.info));
      }
      metadata.merge(header.metadata);
      shards.push_back({shard, std::move(file)});
    });
  }

  void add_indexed_shards() {
    const detail::ShardIndex index = read_shard_index(path);
    for (const std::string& shard : shards_in(index)) {
      const size_t first = tensors.size();
      add(path.parent_path() / shard);
      for (const TensorInfo& info : std::span(tensors).subspan(first)) {
        if (const auto listed = index.find(info.name);
            listed == index.end() || listed->second != shard) {
          throw std::runtime_error("its shard " + quoted_name(shard) + " holds the tensor " +
                                   quoted_name(info.name) + ", which it does not list there");
        }
      }
    }
    for (const auto& [name, shard] : index) {
      if (!places.contains(name)) {
        throw std::runtime_error("its shard " + quoted_name(shard) + " lacks the tensor " +
                                 quoted_name(name));
      }
    }
  }

  fs::path path;
  std::vector<Shard> shards;
  std::vector<TensorInfo> tensors;
  std::unordered_map<std::string, Place> places;
  SafetensorsMetadata metadata;
};

SafetensorsReader::SafetensorsReader(const fs::path& path)
    : files_(on_safetensors_file("read", path, [&] { return std::make_shared<Files>(path); })) {}

const std::vector<TensorInfo>& SafetensorsReader::tensors() const {
  return files_->tensors;
}

const TensorInfo* SafetensorsReader::find(const std::string& name) const {
  const auto place = files_->places.find(name);
  return place == files_->places.end() ? nullptr : &files_->tensors[place->second.tensor];
}

const SafetensorsMetadata& SafetensorsReader::metadata() const {
  return files_->metadata;
}

at::Tensor SafetensorsReader::read(const std::string& name) const {
  const TensorInfo* info = find(name);
  if (info == nullptr) {
    throw UsageError("\"" + printable(files_->path.string()) + "\" has no tensor " +
                     quoted_name(name));
  }
  const Files::Place& place = files_->places.at(name);
  const Files::Shard& shard = files_->shards[place.shard];
  return on_safetensors_file(
      "read", shard.path, [&] { return detail::read_tensor_at(shard.file, place.offset, *info); });
}

struct SafetensorsWriter::Draft {
  Draft(fs::path target, const detail::SafetensorsHeader& header, const std::string& text)
      : path(std::move(target)), file(path), data_start(kHeaderSizeBytes + text.size()) {
    uint64_t data_size = 0;
    for (const detail::SafetensorsEntry& entry : header.entries) {
      unwritten.emplace(entry.info.name, entry);
      data_size += entry.size;
    }
    if (data_size >= kLargeSafetensorsFile) {
      file.remove_abandoned();
    }
    const auto size = std::bit_cast<std::array<char, kHeaderSizeBytes>>(uint64_t{text.size()});
    file.write(0, {size.data(), size.size()});
    file.write(kHeaderSizeBytes, text);
  }

  const fs::path path;
  const detail::TemporaryFile file;
  const uint64_t data_start;
  std::map<std::string, detail::SafetensorsEntry> unwritten;
};

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<TensorInfo>& tensors,
                                     const SafetensorsMetadata& metadata) {
  const detail::SafetensorsHeader header{detail::lay_out_safetensors(tensors), metadata};
  const std::string text = detail::encode_safetensors_header(header);
  on_safetensors_file("write", path, [&] { draft_ = std::make_unique<Draft>(path, header, text); });
}

SafetensorsWriter::SafetensorsWriter(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter& SafetensorsWriter::operator=(SafetensorsWriter&&) noexcept = default;
SafetensorsWriter::~SafetensorsWriter() = default;

void SafetensorsWriter::write(const std::string& name, const at::Tensor& tensor) {
  if (!draft_ || !draft_->unwritten.contains(name)) {
    throw UsageError("the tensor " + quoted_name(name) +
                     " was not declared, or has been written already");
  }
  const detail::SafetensorsEntry& entry = draft_->unwritten.at(name);
  if (describe_dense(name, tensor) != entry.info) {
    throw UsageError(c10::str("the tensor ", quoted_name(name), " was declared as ",
                              entry.info.dtype, " ", c10::IntArrayRef(entry.info.shape),
                              ", and is ", tensor.scalar_type(), " ", tensor.sizes()));
  }
  const at::Tensor data = detail::plain_tensor(tensor);
  on_safetensors_file("write", draft_->path, [&] {
    draft_->file.write(draft_->data_start + entry.offset,
                       {static_cast<const char*>(data.const_data_ptr()), entry.size});
  });
  draft_->unwritten.erase(name);
}

void SafetensorsWriter::commit() {
  if (!draft_) {
    throw UsageError("this SafetensorsWriter has been committed already");
  }
  if (!draft_->unwritten.empty()) {
    throw UsageError("the tensor " + quoted_name(draft_->unwritten.begin()->first) +
                     " was declared and not written");
  }
  // A sync that failed may have lost data and still succeed the next time, so there is no retry.
  const std::unique_ptr<Draft> draft = std::move(draft_);
  on_safetensors_file("write", draft->path, [&] { draft->file.commit(); });
}

StateDict read_safetensors(const fs::path& path) {
  const SafetensorsReader reader(path);
  StateDict tensors;
  for (const TensorInfo& info : reader.tensors()) {
    tensors.insert(info.name, reader.read(info.name));
  }
  return tensors;
}

void write_safetensors(const fs::path& path, const StateDict& tensors,
                       const SafetensorsMetadata& metadata) {
  SafetensorsWriter writer(path, describe_dense(tensors), metadata);
  for (const auto& item : tensors) {
    writer.write(item.key(), item.value());
  }
  writer.commit();
}

void write_sharded_safetensors(const fs::path& folder, const StateDict& tensors,
                               uint64_t max_shard_bytes) {
  detail::lay_out_safetensors(describe_dense(tensors));  // Refuses bad tensors before any writing.
  const std::vector<StateDict> shards = cut_into_shards(tensors, max_shard_bytes);
  on_safetensors_file("write", folder, [&] {
    fs::create_directories(folder);
    const std::set<std::string> earlier = shards_in_folder(folder);
    // Readers prefer the single file, so each of these steps leaves the old weights or the new.
    if (shards.size() == 1) {
      write_model_file(folder / kSingleWeightsFile, tensors);
      fs::remove(folder / kShardIndexFile);
    } else {
      write_shards_and_index(folder, shards, name_shards(shards.size(), earlier));
      fs::remove(folder / kSingleWeightsFile);
    }
    for (const std::string& shard : earlier) {
      fs::remove(folder / shard);
    }
  });
}

}  // namespace tensorcall
