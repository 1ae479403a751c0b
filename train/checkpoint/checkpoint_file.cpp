#include <algorithm>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include <ATen/ops/empty.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/checkpoint/checkpoint_file.h>
#include <tensorcall/train/checkpoint/format1.h>
#include <tensorcall/train/checkpoint/sha256.h>
#include <tensorcall/train/files/safetensors_format.h>

namespace tensorcall::detail {

// nlohmann/json finds these by their arguments. A field's name here is its name in the file.

void to_json(nlohmann::json& out, const SavedValue& value) {
  out = {{"value", nlohmann::json::parse(value.json)}, {"tensors", value.tensors}};
}

void from_json(const nlohmann::json& in, SavedValue& value) {
  value = {in.at("value").dump(), in.at("tensors").get<std::vector<std::string>>()};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavedWeight, name, module, group, tensor, state)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavedArchive, covers, value)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavedGenerator, device_type, tensor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Checkpoint, optimizer, steps, modules, parameters, buffers,
                                   archives, generators, values)

namespace {

constexpr int kFormatVersion = 2;
constexpr const char* kVersionKey = "tensorcall.version";
constexpr const char* kContentsKey = "tensorcall.contents";
constexpr const char* kChecksums = "checksums";
constexpr int64_t kChecksumBytes = sizeof(Sha256::Digest);
/// This is more than the deepest value needs. A deeper text could overflow the stack.
constexpr int kMaxContentsDepth = 80;

std::string encode_contents(const Checkpoint& contents) try {
  nlohmann::json out = contents;
  if (contents.learning_rate) {
    out["learning_rate"] = *contents.learning_rate;
  }
  return out.dump();
} catch (const nlohmann::json::type_error&) {
  throw std::runtime_error("the names in it must be UTF-8");
}

Checkpoint decode_contents(const std::string& text) try {
  const auto in = nlohmann::json::parse(text, [](int depth, auto /*event*/, auto& /*value*/) {
    return depth <= kMaxContentsDepth ? true : throw std::runtime_error("it is nested too deeply");
  });
  auto contents = in.get<Checkpoint>();
  if (in.contains("learning_rate")) {
    contents.learning_rate = in["learning_rate"].get<double>();
  }
  if (contents.steps < 0 || contents.learning_rate.value_or(0) < 0) {
    throw std::runtime_error("its step count or learning rate is negative");
  }
  return contents;
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error("its contents do not follow the format: " + printable(error.what()));
}

/// The row of each tensor among the checksums. Row 0 is the header's.
std::map<std::string, int64_t> checksum_rows(const std::vector<TensorInfo>& tensors) {
  std::map<std::string, int64_t> rows;
  for (const TensorInfo& info : tensors) {
    rows[info.name];
  }
  int64_t next = 0;
  for (auto& [name, row] : rows) {
    row = ++next;
  }
  return rows;
}

std::span<char> checksum_in(const at::Tensor& checksums, int64_t row) {
  return bytes_of(checksums).subspan(row * kChecksumBytes, kChecksumBytes);
}

/// Takes the file's name off the errors of a SafetensorsWriter.
template <class Work>
void with_bare_cause(Work work) try {
  work();
} catch (const UsageError& error) {
  throw std::runtime_error(error.what());
} catch (const Error& error) {
  const std::string text = error.what();
  throw std::runtime_error(text.substr(text.rfind("\": ") + 3));
}

class Format2Reader final : public CheckpointReader {
 public:
  explicit Format2Reader(InputFile file) : file_(std::move(file)) {
    const std::string text = read_safetensors_header(file_);
    data_start_ = kHeaderSizeBytes + text.size();
    SafetensorsHeader header = parse_header(text);
    check_version(header.metadata);
    std::vector<TensorInfo> tensors;
    for (const SafetensorsEntry& entry : header.entries) {
      if (entry.info.name == kChecksums) {
        checksums_ = read_tensor_at(file_, data_start_ + entry.offset, entry.info);
      } else {
        tensors.push_back(entry.info);
        entries_[entry.info.name] = entry;
      }
    }
    rows_ = checksum_rows(tensors);
    if (!checksums_.defined() || checksums_.nbytes() != (rows_.size() + 1) * kChecksumBytes) {
      throw std::runtime_error("it is damaged: it has no checksum for each tensor");
    }
    verify(text, 0, "its header");
    contents_ = decode_contents(header.metadata[kContentsKey]);
  }

  const Checkpoint& contents() const override { return contents_; }
  const TensorInfo& info(const std::string& name) const override { return entry(name).info; }

  at::Tensor read(const std::string& name) const override {
    at::Tensor tensor = read_tensor_at(file_, data_start_ + entry(name).offset, info(name));
    verify(bytes_of(tensor), rows_.at(name), quoted_name(name));
    const std::scoped_lock lock(mutex_);
    verified_.insert(name);
    return tensor;
  }

  void verify_rest() const override {
    std::unique_lock lock(mutex_);
    const std::set<std::string> verified = verified_;
    lock.unlock();
    for (const auto& [name, row] : rows_) {
      if (!verified.contains(name)) {
        read(name);
      }
    }
  }

 private:
  SafetensorsHeader parse_header(const std::string& text) const try {
    return parse_safetensors_header(text, file_.size() - data_start_);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("it is damaged: ") + error.what());
  }

  static void check_version(const SafetensorsMetadata& metadata) {
    const auto version = metadata.find(kVersionKey);
    if (version == metadata.end()) {
      throw std::runtime_error("it is a safetensors file, but not a tensorcall checkpoint");
    }
    if (version->second != std::to_string(kFormatVersion)) {
      throw std::runtime_error("it has format version " + printable(version->second.substr(0, 20)) +
                               ", and this release reads versions 1 and 2");
    }
  }

  const SafetensorsEntry& entry(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
      throw std::runtime_error("it refers to the tensor " + quoted_name(name) + ", which it lacks");
    }
    return found->second;
  }

  void verify(std::span<const char> bytes, int64_t row, const std::string& subject) const {
    if (!std::ranges::equal(Sha256::of(bytes), checksum_in(checksums_, row))) {
      throw std::runtime_error("it is damaged: the checksum of " + subject + " does not match");
    }
  }

  const InputFile file_;
  uint64_t data_start_ = 0;
  std::map<std::string, SafetensorsEntry> entries_;
  std::map<std::string, int64_t> rows_;
  at::Tensor checksums_;
  Checkpoint contents_;

  mutable std::mutex mutex_;
  mutable std::set<std::string> verified_;
};

}  // namespace

std::shared_ptr<const CheckpointReader> open_checkpoint(const std::filesystem::path& path) {
  InputFile file(path);
  std::string start(std::min<uint64_t>(file.size(), kHeaderSizeBytes + 1), '\0');
  file.read(0, start);
  if (start.size() <= kHeaderSizeBytes) {
    throw std::runtime_error("it is cut off after " + std::to_string(start.size()) + " bytes");
  }
  if (start.starts_with(kFormat1Magic)) {
    return open_format1(std::move(file));
  }
  if (start.back() != '{') {
    throw std::runtime_error("it is not a tensorcall checkpoint");
  }
  return std::make_shared<Format2Reader>(std::move(file));
}

CheckpointWriter::CheckpointWriter(const std::filesystem::path& path, const Checkpoint& contents,
                                   std::vector<TensorInfo> tensors)
    : rows_(checksum_rows(tensors)),
      checksums_(at::empty({std::ssize(rows_) + 1, kChecksumBytes}, at::kByte)) {
  tensors.push_back(info_of(kChecksums, checksums_));
  const SafetensorsMetadata metadata{{"format", "pt"},
                                     {kVersionKey, std::to_string(kFormatVersion)},
                                     {kContentsKey, encode_contents(contents)}};
  with_bare_cause([&] {
    const std::string header = encode_safetensors_header({lay_out_safetensors(tensors), metadata});
    std::ranges::copy(Sha256::of(header), checksum_in(checksums_, 0).begin());
    file_ = std::make_unique<SafetensorsWriter>(path, tensors, metadata);
  });
}

void CheckpointWriter::write(const std::string& name, const at::Tensor& tensor) {
  const at::Tensor plain = plain_tensor(tensor);
  std::ranges::copy(Sha256::of(bytes_of(plain)), checksum_in(checksums_, rows_.at(name)).begin());
  with_bare_cause([&] { file_->write(name, plain); });
}

void CheckpointWriter::commit() {
  with_bare_cause([&] {
    file_->write(kChecksums, checksums_);
    file_->commit();
  });
}

}  // namespace tensorcall::detail
