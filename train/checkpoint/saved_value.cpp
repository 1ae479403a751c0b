#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>

#include <tensorcall/train/checkpoint/archive.h>
#include <tensorcall/train/checkpoint/saved_value.h>

namespace tensorcall::detail {
namespace {

using nlohmann::json;

/// Also ends the walk through a list that holds itself.
constexpr int kMaxValueDepth = 16;

std::vector<c10::TypePtr> simple_types() {
  return {c10::AnyType::get(),   c10::NoneType::get(),   c10::BoolType::get(),  c10::IntType::get(),
          c10::FloatType::get(), c10::StringType::get(), c10::TensorType::get()};
}

json encode_type(const c10::Type& type) {
  for (const c10::TypePtr& simple : simple_types()) {
    if (type.kind() == simple->kind()) {
      return simple->annotation_str();
    }
  }
  static const std::map<c10::TypeKind, std::string> kContainers{
      {c10::TypeKind::ListType, "List"},
      {c10::TypeKind::TupleType, "Tuple"},
      {c10::TypeKind::DictType, "Dict"},
      {c10::TypeKind::OptionalType, "Optional"}};
  const auto container = kContainers.find(type.kind());
  if (container == kContainers.end()) {
    throw std::runtime_error("it cannot hold a container of " + type.repr_str());
  }
  json parts = json::array({container->second});
  if (const auto* optional = type.castRaw<c10::OptionalType>()) {
    parts.push_back(encode_type(*optional->getElementType()));
    return parts;
  }
  for (const c10::TypePtr& part : type.containedTypes()) {
    parts.push_back(encode_type(*part));
  }
  return parts;
}

c10::TypePtr decode_type(const json& type) {
  for (const c10::TypePtr& simple : simple_types()) {
    if (type == simple->annotation_str()) {
      return simple;
    }
  }
  const auto container = type.at(0).get<std::string>();
  std::vector<c10::TypePtr> parts;
  for (size_t i = 1; i < type.size(); ++i) {
    parts.push_back(decode_type(type[i]));
  }
  if (container == "Tuple") {
    return c10::TupleType::create(parts);
  }
  if (container == "List" && parts.size() == 1) {
    return c10::ListType::create(parts[0]);
  }
  if (container == "Optional" && parts.size() == 1) {
    return c10::OptionalType::create(parts[0]);
  }
  if (container == "Dict" && parts.size() == 2) {
    return c10::DictType::create(parts[0], parts[1]);
  }
  throw std::runtime_error("it has a value of an unknown type");
}

class ValueEncoder {
 public:
  ValueEncoder(std::string name, NamedTensors& tensors)
      : name_(std::move(name)), tensors_(tensors), first_(tensors.size()) {}

  json encode(const c10::IValue& value, int depth = 0) {
    if (depth > kMaxValueDepth) {
      throw std::runtime_error(quoted_name(name_) + " is nested too deeply");
    }
    if (value.isNone()) {
      return nullptr;
    }
    if (value.isBool()) {
      return value.toBool();
    }
    if (value.isInt()) {
      return value.toInt();
    }
    if (value.isDouble()) {
      return encode_double(value.toDouble());
    }
    if (value.isString()) {
      return encode_text(value.toStringRef());
    }
    if (value.isTensor()) {
      return encode_tensor(value.toTensor());
    }
    if (value.isList()) {
      return {{"list", encode_all(value.toListRef(), depth)},
              {"of", encode_type(*value.toList().elementType())}};
    }
    if (value.isTuple()) {
      return {{"tuple", encode_all(value.toTupleRef().elements().asArrayRef(), depth)}};
    }
    if (value.isGenericDict()) {
      const c10::impl::GenericDict dict = value.toGenericDict();
      return {{"dict", encode_items(dict, depth)},
              {"keys", encode_type(*dict.keyType())},
              {"of", encode_type(*dict.valueType())}};
    }
    if (const auto items = archive_items(value)) {
      return {{"archive", encode_items(*items, depth)}};
    }
    throw std::runtime_error(quoted_name(name_) + " has a value of the kind " + value.tagKind() +
                             ", which a checkpoint cannot hold");
  }

 private:
  static json encode_double(double number) {
    if (std::isfinite(number)) {
      return number;
    }
    return {{"float", std::isnan(number) ? "nan" : (number > 0 ? "inf" : "-inf")}};
  }

  /// JSON holds only UTF-8, and a string may hold any bytes.
  json encode_text(const std::string& text) {
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) {
      return text;
    }
    const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
    std::ranges::copy(text, bytes_of(bytes).begin());
    return {{"bytes", add(bytes)}};
  }

  json encode_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return {{"tensor", nullptr}};
    }
    if (tensor.layout() != at::kStrided) {
      throw std::runtime_error(quoted_name(name_) + " has a tensor that is not dense");
    }
    return {{"tensor", add(tensor)}, {"device", tensor.device().str()}};
  }

  json encode_all(c10::ArrayRef<c10::IValue> values, int depth) {
    json all = json::array();
    for (const c10::IValue& value : values) {
      all.push_back(encode(value, depth + 1));
    }
    return all;
  }

  json encode_items(const c10::impl::GenericDict& dict, int depth) {
    json items = json::array();
    for (const auto& item : dict) {
      items.push_back(encode_all({item.key(), item.value()}, depth));
    }
    return items;
  }

  std::string add(const at::Tensor& tensor) {
    const size_t number = tensors_.size() - first_;
    return tensors_.emplace_back(number == 0 ? name_ : name_ + '#' + std::to_string(number), tensor)
        .first;
  }

  const std::string name_;
  NamedTensors& tensors_;
  const size_t first_;
};

class ValueDecoder {
 public:
  explicit ValueDecoder(const TensorSource& source) : source_(source) {}

  c10::IValue decode(const json& value) const {
    if (value.is_null()) {
      return {};
    }
    if (value.is_boolean()) {
      return value.get<bool>();
    }
    if (value.is_number()) {
      return value.is_number_float() ? c10::IValue(value.get<double>()) : value.get<int64_t>();
    }
    if (value.is_string()) {
      return value.get<std::string>();
    }
    if (value.contains("float")) {
      constexpr double kInfinity = std::numeric_limits<double>::infinity();
      const json& name = value["float"];
      return name == "nan" ? std::nan("") : (name == "inf" ? kInfinity : -kInfinity);
    }
    if (value.contains("bytes")) {
      const at::Tensor bytes = plain_tensor(source_(value["bytes"].get<std::string>()));
      return std::string(bytes_of(bytes).begin(), bytes_of(bytes).end());
    }
    if (value.contains("tensor")) {
      return value["tensor"].is_null() ? at::Tensor() : decode_tensor(value);
    }
    if (value.contains("list")) {
      c10::impl::GenericList list(decode_type(value.at("of")));
      for (const json& element : value["list"]) {
        list.push_back(decode_as(element, list.elementType()));
      }
      return list;
    }
    if (value.contains("tuple")) {
      std::vector<c10::IValue> elements;
      for (const json& element : value["tuple"]) {
        elements.push_back(decode(element));
      }
      return c10::ivalue::Tuple::create(std::move(elements));
    }
    if (value.contains("dict")) {
      return decode_items(value["dict"], decode_type(value.at("keys")),
                          decode_type(value.at("of")));
    }
    return make_archive_value(
        decode_items(value.at("archive"), c10::StringType::get(), c10::AnyType::get()));
  }

 private:
  at::Tensor decode_tensor(const json& value) const {
    const c10::Device device(value.at("device").get<std::string>());
    return source_(value["tensor"].get<std::string>()).to(device);
  }

  c10::IValue decode_as(const json& value, const c10::TypePtr& type) const {
    c10::IValue decoded = decode(value);
    if (!decoded.type()->isSubtypeOf(*type)) {
      throw std::runtime_error("it has a container with an element of another type");
    }
    return decoded;
  }

  c10::impl::GenericDict decode_items(const json& items, const c10::TypePtr& keys,
                                      const c10::TypePtr& values) const {
    c10::impl::GenericDict dict(keys, values);
    for (const json& item : items) {
      dict.insert(decode_as(item.at(0), keys), decode_as(item.at(1), values));
    }
    return dict;
  }

  const TensorSource& source_;
};

}  // namespace

SavedValue save_value(const c10::IValue& value, const std::string& name, NamedTensors& tensors) {
  const size_t first = tensors.size();
  SavedValue saved{ValueEncoder(name, tensors).encode(value).dump(), {}};
  for (size_t i = first; i < tensors.size(); ++i) {
    saved.tensors.push_back(tensors[i].first);
  }
  return saved;
}

c10::IValue restore_value(const SavedValue& saved, const TensorSource& source) try {
  return ValueDecoder(source).decode(json::parse(saved.json));
} catch (const json::exception&) {
  throw std::runtime_error("it has a value that does not follow the format");
} catch (const c10::Error& error) {
  throw std::runtime_error(std::string("one of its values cannot be restored: ") +
                           error.what_without_backtrace());
}

}  // namespace tensorcall::detail
