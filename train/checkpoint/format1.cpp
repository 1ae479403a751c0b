#include <algorithm>
#include <array>
#include <stdexcept>

#include <c10/util/safe_numerics.h>

#include <tensorcall/train/checkpoint/archive.h>
#include <tensorcall/train/checkpoint/format1.h>
#include <tensorcall/train/checkpoint/sha256.h>

namespace tensorcall::detail {
namespace {

/// A dtype's code is its place here.
constexpr std::array kFormat1Dtypes{at::kFloat, at::kDouble, at::kHalf,         at::kBFloat16,
                                    at::kLong,  at::kInt,    at::kShort,        at::kChar,
                                    at::kByte,  at::kBool,   at::kComplexFloat, at::kComplexDouble};

class Format1Reader final : public CheckpointReader {
 public:
  explicit Format1Reader(InputFile file) : file_(std::move(file)), end_(file_.size()) {
    open_envelope();
    contents_.optimizer = text();
    contents_.steps = number<int64_t>();
    const bool has_rate = number<uint8_t>() != 0;
    if (const auto rate = number<double>(); has_rate) {
      contents_.learning_rate = rate;
    }
    for (auto parameters = number<uint64_t>(); parameters > 0; --parameters) {
      SavedWeight& parameter = contents_.parameters.emplace_back();
      parameter.tensor = tensor();
      for (auto entries = number<uint64_t>(); entries > 0; --entries) {
        const std::string name = text();
        parameter.state[name] = tensor();
      }
      if (parameter.state.contains("archive") && parameter.state.contains("covers")) {
        convert_archive(std::exchange(parameter.state, {}));
      }
    }
    expect(position_ == end_ && contents_.steps >= 0);
  }

  const Checkpoint& contents() const override { return contents_; }
  const TensorInfo& info(const std::string& name) const override { return places_.at(name).info; }

  at::Tensor read(const std::string& name) const override {
    const Place& place = places_.at(name);
    return place.from_archive.defined() ? plain_copy(place.from_archive)
                                        : read_tensor_at(file_, place.offset, place.info);
  }

  /// One checksum covers the whole file, and the constructor has checked it.
  void verify_rest() const override {}

 private:
  struct Place {
    TensorInfo info;
    uint64_t offset = 0;
    at::Tensor from_archive = {};
  };

  /// Checks the header and the checksum, and leaves what lies between them to be read.
  void open_envelope() {
    constexpr uint64_t kHeaderBytes = kFormat1Magic.size() + sizeof(uint32_t) + sizeof(uint64_t);
    const std::string cut_off = "it is cut off after " + std::to_string(file_.size());
    Sha256::Digest stored{};
    if (file_.size() < kHeaderBytes + stored.size()) {
      throw std::runtime_error(cut_off + " bytes");
    }
    skip(kFormat1Magic.size());
    if (const auto version = number<uint32_t>(); version != 1) {
      throw std::runtime_error("it is damaged: it begins as format version 1 does, and claims " +
                               ("format version " + std::to_string(version)));
    }
    if (const auto size = number<uint64_t>(); file_.size() < size) {
      throw std::runtime_error(cut_off + " of " + std::to_string(size) + " bytes");
    }
    end_ -= stored.size();
    file_.read(end_, stored);
    Sha256 hash;
    std::string piece;
    for (uint64_t offset = 0; offset < end_; offset += piece.size()) {
      piece.resize(std::min<uint64_t>(end_ - offset, 1U << 20U));
      file_.read(offset, piece);
      hash.add(piece);
    }
    if (hash.finish() != stored) {
      throw std::runtime_error("it is damaged: its checksum does not match");
    }
  }

  void convert_archive(const std::map<std::string, std::string>& entries) {
    const at::Tensor covers = read(entries.at("covers"));
    const at::Tensor bytes = read(entries.at("archive"));
    expect(covers.scalar_type() == at::kLong);
    const auto* const places = covers.const_data_ptr<int64_t>();
    NamedTensors tensors;
    contents_.archives.push_back(
        {{places, places + covers.numel()},
         save_value(archive_to_value({bytes_of(bytes).data(), bytes.nbytes()}),
                    "archive." + entries.at("archive"), tensors)});
    for (const auto& [name, value] : tensors) {
      places_[name] = {info_of(name, value), 0, value};
    }
  }

  static void expect(bool condition) {
    if (!condition) {
      throw std::runtime_error("its contents do not follow the format");
    }
  }

  /// Returns the offset of the bytes that it passes.
  uint64_t skip(uint64_t size) {
    expect(size <= end_ - position_);
    return std::exchange(position_, position_ + size);
  }

  template <class T>
  T number() {
    T value{};
    file_.read(skip(sizeof value), {reinterpret_cast<char*>(&value), sizeof value});
    return value;
  }

  std::string text() {
    const auto size = number<uint64_t>();
    const uint64_t offset = skip(size);
    std::string value(size, '\0');
    file_.read(offset, value);
    return value;
  }

  /// Notes where a tensor lies, and returns a name for it.
  std::string tensor() {
    const auto code = number<uint8_t>();
    expect(code < kFormat1Dtypes.size());
    TensorInfo info{std::to_string(places_.size()), kFormat1Dtypes[code], {}};
    uint64_t size = c10::elementSize(info.dtype);
    for (auto dimensions = number<uint64_t>(); dimensions > 0; --dimensions) {
      const int64_t extent = info.shape.emplace_back(number<int64_t>());
      expect(extent >= 0 && !c10::mul_overflows(size, static_cast<uint64_t>(extent), &size));
    }
    places_[info.name] = {info, skip(size)};
    return info.name;
  }

  const InputFile file_;
  uint64_t position_ = 0;
  uint64_t end_;
  Checkpoint contents_;
  std::map<std::string, Place> places_;
};

}  // namespace

std::shared_ptr<const CheckpointReader> open_format1(InputFile file) {
  return std::make_shared<Format1Reader>(std::move(file));
}

}  // namespace tensorcall::detail
