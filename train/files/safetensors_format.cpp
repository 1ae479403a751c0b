#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/train/files/safetensors_format.h>

namespace tensorcall::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* kMetadataKey = "__metadata__";
constexpr size_t kMaxSafetensorsDimensions = 64;
constexpr size_t kMaxJsonDepth = 32;
/// Leaves room to add a header's size, and to double a dimension, within a file offset.
constexpr uint64_t kMaxSafetensorsData = std::numeric_limits<int64_t>::max() / 4;

struct SafetensorsDtype {
  std::string_view name;
  c10::ScalarType dtype;
};

constexpr auto kSafetensorsDtypes = std::to_array<SafetensorsDtype>({
    {"BOOL", c10::kBool},
    {"U8", c10::kByte},
    {"I8", c10::kChar},
    {"U16", c10::kUInt16},
    {"I16", c10::kShort},
    {"U32", c10::kUInt32},
    {"I32", c10::kInt},
    {"U64", c10::kUInt64},
    {"I64", c10::kLong},
    {"F4", c10::kFloat4_e2m1fn_x2},
    {"F8_E4M3", c10::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", c10::kFloat8_e4m3fnuz},
    {"F8_E5M2", c10::kFloat8_e5m2},
    {"F8_E5M2FNUZ", c10::kFloat8_e5m2fnuz},
    {"F8_E8M0", c10::kFloat8_e8m0fnu},
    {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"F32", c10::kFloat},
    {"F64", c10::kDouble},
    {"C64", c10::kComplexFloat},
});

/// A header's last dimension counts the 4-bit numbers of this dtype, and libtorch's counts pairs.
constexpr c10::ScalarType kPackedDtype = c10::kFloat4_e2m1fn_x2;

/// The member of a tensor's entry that holds libtorch's name for a dtype that the format lacks.
/// Other readers ignore it.
constexpr const char* kTorchDtypeKey = "torch_dtype";

/// The dtype that a header gives for `dtype`: itself, or else one that holds the same bytes.
const SafetensorsDtype& stored_dtype(c10::ScalarType dtype) {
  const auto* known = std::ranges::find(kSafetensorsDtypes, dtype, &SafetensorsDtype::dtype);
  if (known != kSafetensorsDtypes.end()) {
    return *known;
  }
  if (c10::isComplexType(dtype)) {
    return stored_dtype(c10::toRealValueType(dtype));
  }
  return stored_dtype(c10::elementSize(dtype) == 1 ? c10::kByte : c10::kUInt16);
}

bool can_be_stored(c10::ScalarType dtype) {
  return dtype >= c10::kByte && dtype < c10::ScalarType::Undefined && !c10::isQIntType(dtype);
}

/// Turns the description of what is stored into that of the dtype that `torch_name` names. Returns
/// false if that dtype would not have been stored in this way.
bool restore_dtype(TensorInfo& info, const Json& torch_name) {
  for (int number = 0; number < static_cast<int>(c10::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<c10::ScalarType>(number);
    if (torch_name != c10::toString(dtype) || !can_be_stored(dtype) || dtype == info.dtype ||
        stored_dtype(dtype).dtype != info.dtype) {
      continue;
    }
    if (c10::isComplexType(dtype)) {
      if (info.shape.empty() || info.shape.back() != 2) {
        return false;
      }
      info.shape.pop_back();
    }
    info.dtype = dtype;
    return true;
  }
  return false;
}

/// A first pass over a JSON text. It refuses what the library's tree would hide or pay dearly for:
/// a key that comes twice, and deep nesting. It also notes the order of the outermost keys.
class JsonSurvey {
 public:
  explicit JsonSurvey(std::string subject) : subject_(std::move(subject)) {}

  static bool null() { return true; }
  static bool boolean(bool /*value*/) { return true; }
  static bool number_integer(int64_t /*value*/) { return true; }
  static bool number_unsigned(uint64_t /*value*/) { return true; }
  static bool number_float(double /*value*/, const std::string& /*text*/) { return true; }
  static bool string(const std::string& /*value*/) { return true; }
  static bool binary(const Json::binary_t& /*value*/) { return true; }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    if (!open_keys_.back().insert(name).second) {
      throw std::runtime_error(subject_ + " has " + quoted_name(name) + " twice");
    }
    if (open_keys_.size() == 1) {
      outer_keys_.push_back(name);
    }
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) const {
    throw std::runtime_error(subject_ + " is not valid JSON, at its byte " +
                             std::to_string(position));
  }

  const std::vector<std::string>& outer_keys() const { return outer_keys_; }

 private:
  bool open() {
    if (open_keys_.size() == kMaxJsonDepth) {
      throw std::runtime_error(subject_ + " is nested too deeply");
    }
    open_keys_.emplace_back();
    return true;
  }
  bool close() {
    open_keys_.pop_back();
    return true;
  }

  std::string subject_;
  std::vector<std::set<std::string>> open_keys_;
  std::vector<std::string> outer_keys_;
};

Json parse_surveyed(std::string_view text, JsonSurvey& survey) {
  Json::sax_parse(text, &survey);
  return Json::parse(text);
}

/// Returns null if `object` is no object, or lacks the key.
const Json& json_member(const Json& object, const char* key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

bool is_list_of_sizes(const Json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const Json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() <= kMaxSafetensorsData;
         });
}

/// The size of the tensor's data. A shape that libtorch cannot have throws an `E`.
template <class E>
uint64_t safetensors_data_size(const TensorInfo& info) {
  if (info.shape.size() > kMaxSafetensorsDimensions) {
    throw E("the tensor " + quoted_name(info.name) + " has more than 64 dimensions");
  }
  // The other dimensions of an empty tensor count too, since its strides are their products.
  uint64_t size = c10::elementSize(info.dtype);
  for (const int64_t extent : info.shape) {
    const auto factor = std::max<uint64_t>(static_cast<uint64_t>(extent), 1);
    if (factor > kMaxSafetensorsData / size) {
      throw E("the tensor " + quoted_name(info.name) + " has an impossible shape");
    }
    size *= factor;
  }
  return std::ranges::count(info.shape, 0) > 0 ? 0 : size;
}

SafetensorsEntry parse_safetensors_entry(const std::string& name, const Json& fields) {
  const auto fault = [&](const std::string& what) {
    return std::runtime_error("the tensor " + quoted_name(name) + " " + what);
  };
  const Json& dtype = json_member(fields, "dtype");
  const Json& shape = json_member(fields, "shape");
  const Json& offsets = json_member(fields, "data_offsets");
  if (!dtype.is_string()) {
    throw fault("has no dtype");
  }
  const auto& dtype_name = dtype.get_ref<const std::string&>();
  const auto* known = std::ranges::find(kSafetensorsDtypes, dtype_name, &SafetensorsDtype::name);
  if (known == kSafetensorsDtypes.end()) {
    throw fault("has the dtype " + quoted_name(dtype_name) + ", which libtorch lacks");
  }
  if (!is_list_of_sizes(shape)) {
    throw fault("has no valid shape");
  }
  if (!is_list_of_sizes(offsets) || offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw fault("has no valid data_offsets");
  }

  TensorInfo info{name, known->dtype, shape.get<std::vector<int64_t>>()};
  if (info.dtype == kPackedDtype) {
    if (info.shape.empty() || info.shape.back() % 2 != 0) {
      throw fault("has 4-bit numbers, so its last dimension must be even");
    }
    info.shape.back() /= 2;
  }
  if (const Json& torch_name = json_member(fields, kTorchDtypeKey);
      !torch_name.is_null() && !restore_dtype(info, torch_name)) {
    throw fault("has a torch_dtype that does not fit its dtype and shape");
  }
  const uint64_t size = safetensors_data_size<std::runtime_error>(info);
  const auto offset = offsets[0].get<uint64_t>();
  if (const uint64_t given = offsets[1].get<uint64_t>() - offset; given != size) {
    throw fault("has " + std::to_string(given) + " bytes, and its shape and dtype need " +
                std::to_string(size));
  }
  return {std::move(info), offset, size};
}

std::map<std::string, std::string> parse_safetensors_metadata(const Json& metadata) {
  if (metadata.is_null()) {
    return {};
  }
  if (!metadata.is_object() ||
      !std::all_of(metadata.begin(), metadata.end(), std::mem_fn(&Json::is_string))) {
    throw std::runtime_error("its metadata is not a map from text to text");
  }
  return metadata.get<std::map<std::string, std::string>>();
}

void check_data_is_covered(const std::vector<SafetensorsEntry>& entries, uint64_t data_size) {
  std::vector<const SafetensorsEntry*> by_offset;
  by_offset.reserve(entries.size());
  for (const SafetensorsEntry& entry : entries) {
    by_offset.push_back(&entry);
  }
  std::ranges::sort(by_offset, {},
                    [](const auto* entry) { return std::pair(entry->offset, entry->size); });
  uint64_t end = 0;
  for (const SafetensorsEntry* entry : by_offset) {
    if (entry->offset != end) {
      throw std::runtime_error("the tensor " + quoted_name(entry->info.name) +
                               (entry->offset < end ? " overlaps another" : " follows a gap"));
    }
    end += entry->size;
  }
  if (end != data_size) {
    throw std::runtime_error(std::string(end > data_size ? "it is cut off" : "it is too long") +
                             ": its header describes " + std::to_string(end) +
                             " bytes of data, and it holds " + std::to_string(data_size));
  }
}

std::string json_string(const std::string& text) try {
  return Json(text).dump();
} catch (const Json::type_error&) {
  throw UsageError("names and metadata in safetensors must be UTF-8, and " + quoted_name(text) +
                   " is not");
}

}  // namespace

std::string read_safetensors_header(const InputFile& file) {
  if (file.size() < kHeaderSizeBytes) {
    throw std::runtime_error(file.size() == 0 ? "it is empty" : "it is cut off");
  }
  std::array<char, kHeaderSizeBytes> first{};
  file.read(0, first);
  const auto size = std::bit_cast<uint64_t>(first);
  if (size > kMaxSafetensorsJson) {
    const std::string_view start(first.data(), first.size());
    if (start == "version ") {
      throw std::runtime_error("it is a Git LFS pointer, and the weights were not downloaded");
    }
    throw std::runtime_error(
        start.starts_with("PK\x03\x04")
            ? "it is a zip archive, as torch.save writes them, and not a safetensors file"
            : "it is not a safetensors file, or its header is over 100,000,000 bytes");
  }
  if (size > file.size() - kHeaderSizeBytes) {
    throw std::runtime_error("it is cut off within its header");
  }
  std::string text(size, '\0');
  file.read(kHeaderSizeBytes, text);
  return text;
}

SafetensorsHeader parse_safetensors_header(std::string_view text, uint64_t data_size) {
  JsonSurvey survey("its header");
  const Json json = parse_surveyed(text, survey);
  if (!json.is_object()) {
    throw std::runtime_error("its header is not a JSON object");
  }
  SafetensorsHeader header;
  for (const std::string& name : survey.outer_keys()) {
    if (name == kMetadataKey) {
      header.metadata = parse_safetensors_metadata(json.at(name));
    } else {
      header.entries.push_back(parse_safetensors_entry(name, json.at(name)));
    }
  }
  check_data_is_covered(header.entries, data_size);
  return header;
}

std::vector<SafetensorsEntry> lay_out_safetensors(const std::vector<TensorInfo>& tensors) {
  std::vector<SafetensorsEntry> entries;
  std::set<std::string_view> names;
  for (const TensorInfo& info : tensors) {
    const auto fault = [&](const std::string& what) {
      return UsageError("the tensor " + quoted_name(info.name) + " " + what);
    };
    if (info.name == kMetadataKey) {
      throw fault("has the name that safetensors keeps for its metadata");
    }
    if (!names.insert(info.name).second) {
      throw fault("is declared twice");
    }
    if (!can_be_stored(info.dtype)) {
      throw fault(std::string("has the dtype ") + c10::toString(info.dtype) +
                  ", which safetensors lacks");
    }
    if (info.dtype == kPackedDtype && info.shape.empty()) {
      throw fault("has 4-bit numbers, so it needs a dimension");
    }
    entries.push_back({info, 0, safetensors_data_size<UsageError>(info)});
  }
  // The format allows no padding, so only putting the wider elements first keeps all aligned.
  uint64_t end = 0;
  for (const size_t width : {16, 8, 4, 2, 1}) {
    for (SafetensorsEntry& entry : entries) {
      if (c10::elementSize(entry.info.dtype) == width) {
        entry.offset = std::exchange(end, end + entry.size);
      }
      if (end > kMaxSafetensorsData) {
        throw UsageError("the tensors are too large for one file");
      }
    }
  }
  return entries;
}

std::string encode_safetensors_header(const SafetensorsHeader& header) {
  // The members are joined here, since the library's objects either sort their keys or take
  // quadratic time.
  std::string text = "{";
  const auto add = [&](const std::string& key, const std::string& value) {
    text += (text.back() == '{' ? "" : ",") + json_string(key) + ":" + value;
  };
  if (!header.metadata.empty()) {
    add(kMetadataKey, "{");
    for (const auto& [key, value] : header.metadata) {
      add(key, json_string(value));
    }
    text += "}";
  }
  for (const auto& [info, offset, size] : header.entries) {
    const SafetensorsDtype& stored = stored_dtype(info.dtype);
    Json fields{{"dtype", std::string(stored.name)},
                {"data_offsets", Json::array({offset, offset + size})}};
    std::vector<int64_t> shape = info.shape;
    if (info.dtype == kPackedDtype) {
      shape.back() *= 2;
    } else if (info.dtype != stored.dtype) {
      fields[kTorchDtypeKey] = c10::toString(info.dtype);
      if (c10::isComplexType(info.dtype)) {
        shape.push_back(2);
      }
    }
    fields["shape"] = shape;
    add(info.name, fields.dump());
  }
  text += "}";
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kMaxSafetensorsJson) {
    throw UsageError("the names and metadata take " + std::to_string(text.size()) +
                     " bytes, and safetensors allows " + std::to_string(kMaxSafetensorsJson));
  }
  return text;
}

ShardIndex parse_shard_index(std::string_view text) {
  JsonSurvey survey("it");
  const Json json = parse_surveyed(text, survey);
  const Json& weight_map = json_member(json, "weight_map");
  if (!weight_map.is_object()) {
    throw std::runtime_error("it has no weight_map, so it is not an index of shards");
  }
  ShardIndex index;
  for (const auto& [name, shard] : weight_map.get_ref<const Json::object_t&>()) {
    const std::string file = shard.is_string() ? shard.get<std::string>() : "";
    const std::filesystem::path path = std::filesystem::path(file).lexically_normal();
    if (path.empty() || file.find('\0') != std::string::npos) {
      throw std::runtime_error("it gives the tensor " + quoted_name(name) + " no file name");
    }
    if (path.is_absolute() || *path.begin() == "..") {
      throw std::runtime_error("its shard " + quoted_name(file) + " is outside its folder");
    }
    index.emplace(name, path.string());
  }
  return index;
}

std::string encode_shard_index(const ShardIndex& index, uint64_t total_size) {
  Json json;
  json["metadata"]["total_size"] = total_size;
  json["weight_map"] = index;
  return json.dump(2) + "\n";
}

}  // namespace tensorcall::detail
