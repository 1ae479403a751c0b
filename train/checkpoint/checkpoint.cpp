#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <openssl/evp.h>

#include <tensorcall/base/whole_file.h>
#include <tensorcall/train/checkpoint/checkpoint.h>

namespace tensorcall::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr std::string_view kMagic = "TCALLCKP";
constexpr uint32_t kVersion = 1;
constexpr size_t kHeaderBytes = kMagic.size() + sizeof(uint32_t) + sizeof(uint64_t);
constexpr size_t kDigestBytes = 32;

/// A dtype's code is its place here, so new ones go at the end.
constexpr std::array kDtypes{at::kFloat, at::kDouble, at::kHalf,         at::kBFloat16,
                             at::kLong,  at::kInt,    at::kShort,        at::kChar,
                             at::kByte,  at::kBool,   at::kComplexFloat, at::kComplexDouble};

std::string sha256(std::string_view bytes) {
  std::string digest(kDigestBytes, '\0');
  if (EVP_Digest(bytes.data(), bytes.size(), reinterpret_cast<unsigned char*>(digest.data()),
                 nullptr, EVP_sha256(), nullptr) != 1) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  }
  return digest;
}

class CheckpointEncoder {
 public:
  std::string encode(const Checkpoint& checkpoint) && {
    bytes_ = kMagic;
    number(kVersion);
    number(uint64_t{0});  // The file's size, once it is known.
    text(checkpoint.optimizer);
    number(checkpoint.steps);
    number(static_cast<uint8_t>(checkpoint.learning_rate.has_value()));
    number(checkpoint.learning_rate.value_or(0));
    number<uint64_t>(checkpoint.parameters.size());
    for (const SavedParameter& parameter : checkpoint.parameters) {
      tensor(parameter.weight);
      number<uint64_t>(parameter.state.size());
      for (const auto& [name, value] : parameter.state) {
        text(name);
        tensor(value);
      }
    }
    const uint64_t size = bytes_.size() + kDigestBytes;
    std::memcpy(&bytes_[kHeaderBytes - sizeof size], &size, sizeof size);
    bytes_ += sha256(bytes_);
    return std::move(bytes_);
  }

 private:
  template <class T>
  void number(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void text(const std::string& value) {
    number<uint64_t>(value.size());
    bytes_ += value;
  }

  void tensor(const at::Tensor& value) {
    const auto* const dtype = std::ranges::find(kDtypes, value.scalar_type());
    if (dtype == kDtypes.end()) {
      throw std::runtime_error(c10::str("it cannot hold a tensor of ", value.scalar_type()));
    }
    number(static_cast<uint8_t>(dtype - kDtypes.begin()));
    number<uint64_t>(value.dim());
    for (const int64_t size : value.sizes()) {
      number(size);
    }
    if (value.numel() != 0) {
      const at::Tensor dense = value.cpu().contiguous();  // A device map may have moved it.
      bytes_.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    }
  }

  std::string bytes_;
};

class CheckpointDecoder {
 public:
  explicit CheckpointDecoder(std::string_view file) : rest_(file) {}

  Checkpoint decode() && {
    open_envelope();
    Checkpoint checkpoint;
    checkpoint.optimizer = text();
    checkpoint.steps = number<int64_t>();
    const bool has_rate = number<uint8_t>() != 0;
    if (const auto rate = number<double>(); has_rate) {
      checkpoint.learning_rate = rate;
    }
    for (auto parameters = number<uint64_t>(); parameters > 0; --parameters) {
      SavedParameter& parameter = checkpoint.parameters.emplace_back();
      parameter.weight = tensor();
      for (auto entries = number<uint64_t>(); entries > 0; --entries) {
        const std::string name = text();
        parameter.state[name] = tensor();
      }
    }
    expect(rest_.empty() && checkpoint.steps >= 0);
    return checkpoint;
  }

 private:
  /// Checks the header and the digest, and leaves what lies between them.
  void open_envelope() {
    const std::string_view file = rest_;
    if (!kMagic.starts_with(file.substr(0, kMagic.size()))) {
      throw std::runtime_error("it is not a tensorcall checkpoint");
    }
    if (file.size() < kHeaderBytes + kDigestBytes) {
      throw std::runtime_error("it is cut off after " + std::to_string(file.size()) + " bytes");
    }
    take(kMagic.size());
    if (const auto version = number<uint32_t>(); version != kVersion) {
      throw std::runtime_error("it has format version " + std::to_string(version) +
                               ", and this release reads version " + std::to_string(kVersion));
    }
    const auto size = number<uint64_t>();
    if (file.size() < size) {
      throw std::runtime_error("it is cut off after " + std::to_string(file.size()) + " of " +
                               std::to_string(size) + " bytes");
    }
    const size_t covered = file.size() - kDigestBytes;
    if (sha256(file.substr(0, covered)) != file.substr(covered)) {
      throw std::runtime_error("it is damaged: its checksum does not match");
    }
    rest_.remove_suffix(kDigestBytes);
  }

  static void expect(bool condition) {
    if (!condition) {
      throw std::runtime_error("its contents do not follow the format");
    }
  }

  std::string_view take(uint64_t size) {
    expect(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  at::Tensor tensor() {
    const auto code = number<uint8_t>();
    expect(code < kDtypes.size());
    uint64_t size = c10::elementSize(kDtypes[code]);
    std::vector<int64_t> shape;
    for (auto dimensions = number<uint64_t>(); dimensions > 0; --dimensions) {
      const int64_t extent = shape.emplace_back(number<int64_t>());
      expect(extent >= 0 && !c10::mul_overflows(size, static_cast<uint64_t>(extent), &size));
    }
    const std::string_view data = take(size);
    at::Tensor value = at::empty(shape, kDtypes[code]);
    std::ranges::copy(data, static_cast<char*>(value.mutable_data_ptr()));
    return value;
  }

  std::string_view rest_;
};

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  replace_whole_file(path, CheckpointEncoder().encode(checkpoint));
}

Checkpoint read_checkpoint(const std::filesystem::path& path) {
  return CheckpointDecoder(read_whole_file(path)).decode();
}

}  // namespace tensorcall::detail
