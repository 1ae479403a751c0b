#include <map>

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/tensor_codec.h>
#include <tensorcall/wire/torch_codecs.h>

namespace tensorcall {
namespace detail {
namespace {

using ScalarValue = std::variant<bool, int64_t, uint64_t, double, std::complex<double>>;

/// These are the kinds of an IValue, and of the types that its lists and dictionaries declare.
enum class ValueKind : uint8_t {
  None,
  Bool,
  Int,
  Float,
  Complex,
  String,
  Device,
  Tensor,
  Tuple,
  List,
  Dict,
  // Only a type can be of these kinds.
  Optional,
  Number,
  Any
};

/// Carries a type through `read` and `write`, which limit how deeply it may nest.
class DeclaredType {
 public:
  explicit DeclaredType(c10::TypePtr declared) : type(std::move(declared)) {}
  c10::TypePtr type;
};

[[noreturn]] void refuse_ivalue(const std::string& what) {
  throw UsageError("an IValue with " + what +
                   " cannot be sent; it may hold None, numbers, strings, devices, tensors, and "
                   "plain tuples, lists and dictionaries of those");
}

ValueKind kind_of(const c10::Type& type) {
  using enum c10::TypeKind;
  static const auto& kinds = *new std::map<c10::TypeKind, ValueKind>{
      {NoneType, ValueKind::None},        {BoolType, ValueKind::Bool},
      {IntType, ValueKind::Int},          {FloatType, ValueKind::Float},
      {ComplexType, ValueKind::Complex},  {StringType, ValueKind::String},
      {DeviceObjType, ValueKind::Device}, {TensorType, ValueKind::Tensor},
      {TupleType, ValueKind::Tuple},      {ListType, ValueKind::List},
      {DictType, ValueKind::Dict},        {OptionalType, ValueKind::Optional},
      {NumberType, ValueKind::Number},    {AnyType, ValueKind::Any}};
  const auto found = kinds.find(type.kind());
  const auto* tuple = type.castRaw<c10::TupleType>();
  if (found == kinds.end() || (tuple != nullptr && tuple->schema())) {
    refuse_ivalue("the type " + type.repr_str());
  }
  return found->second;
}

}  // namespace
}  // namespace detail

template <>
struct Codec<detail::DeclaredType> {
  using Declared = detail::DeclaredType;
  static constexpr std::string_view name = "type";

  static void encode(Writer& out, const Declared& declared) {
    out.write(detail::kind_of(*declared.type));
    // An optional type lists None among its parts.
    const auto* optional = declared.type->castRaw<c10::OptionalType>();
    const auto parts = optional != nullptr ? std::vector{optional->getElementType()}
                                           : declared.type->containedTypes().vec();
    out.write_size(parts.size());
    for (const c10::TypePtr& part : parts) {
      out.write(Declared(part));
    }
  }

  static Declared decode(Reader& in) try {
    const auto kind = in.read<detail::ValueKind>();
    std::vector<c10::TypePtr> parts(in.read_count(2));
    for (c10::TypePtr& part : parts) {
      part = in.read<Declared>().type;
    }
    return Declared(make_type(kind, std::move(parts)));
  } catch (const ProtocolError&) {
    throw;
  } catch (const std::exception&) {
    Reader::fail("an IValue declares a type that cannot be");
  }

  static c10::TypePtr make_type(detail::ValueKind kind, std::vector<c10::TypePtr> parts) {
    using enum detail::ValueKind;
    switch (kind) {
      case None:
        return c10::NoneType::get();
      case Bool:
        return c10::BoolType::get();
      case Int:
        return c10::IntType::get();
      case Float:
        return c10::FloatType::get();
      case Complex:
        return c10::ComplexType::get();
      case String:
        return c10::StringType::get();
      case Device:
        return c10::DeviceObjType::get();
      case Tensor:
        return c10::TensorType::get();
      case Number:
        return c10::NumberType::get();
      case Any:
        return c10::AnyType::get();
      case Tuple:
        return c10::TupleType::create(std::move(parts));
      case List:
        return c10::ListType::create(parts.at(0));
      case Optional:
        return c10::OptionalType::create(parts.at(0));
      case Dict:
        return c10::DictType::create(parts.at(0), parts.at(1));
    }
    Reader::fail("an IValue declares a type of an unknown kind");
  }
};

namespace detail {
namespace {

/// Reads an item of a list or dictionary. libtorch trusts those to have the declared type.
c10::IValue read_item_of(const c10::TypePtr& type, Reader& in) {
  auto item = in.read<c10::IValue>();
  if (!(item.isTensor() ? c10::TensorType::get() : item.type())->isSubtypeOf(*type)) {
    Reader::fail("an item of an IValue is not of the declared type");
  }
  return item;
}

c10::IValue read_list(Reader& in) {
  const c10::TypePtr type = in.read<DeclaredType>().type;
  c10::impl::GenericList list(type);
  for (size_t count = in.read_count(); count > 0; --count) {
    list.push_back(read_item_of(type, in));
  }
  return list;
}

c10::IValue read_dict(Reader& in) {
  const c10::TypePtr type = in.read<DeclaredType>().type;
  const auto* declared = type->castRaw<c10::DictType>();
  if (declared == nullptr) {
    Reader::fail("a dictionary declares another type");
  }
  c10::impl::GenericDict dict(declared->getKeyType(), declared->getValueType());
  for (size_t count = in.read_count(); count > 0; --count) {
    const c10::IValue key = read_item_of(declared->getKeyType(), in);
    if (key.isNone() || key.isTuple() || key.isList() || key.isGenericDict() ||
        !dict.insert(key, read_item_of(declared->getValueType(), in)).second) {
      Reader::fail("a dictionary has a key twice, or one that cannot be");
    }
  }
  return dict;
}

}  // namespace

void ScalarCodec::encode(Writer& out, const at::Scalar& value) {
  if (value.isSymbolic()) {
    throw UsageError("a symbolic Scalar cannot be sent");
  }
  out.write(value.isBoolean()         ? ScalarValue(value.toBool())
            : value.isFloatingPoint() ? ScalarValue(value.toDouble())
            : value.isComplex()       ? ScalarValue(std::complex<double>(value.toComplexDouble()))
            : value.type() == at::kUInt64 ? ScalarValue(value.toUInt64())
                                          : ScalarValue(value.toLong()));
}

at::Scalar ScalarCodec::decode(Reader& in) {
  return std::visit(
      []<class T>(T value) -> at::Scalar {
        if constexpr (std::is_arithmetic_v<T>) {
          return value;
        } else {
          return c10::complex<double>(value);
        }
      },
      in.read<ScalarValue>());
}

void IValueCodec::encode(Writer& out, const c10::IValue& value) {
  using enum ValueKind;
  const auto write = [&](ValueKind kind, const auto& content) {
    out.write(kind);
    out.write(content);
  };
  if (value.isTensor()) {
    write(Tensor, value.toTensor());
  } else if (value.isNone()) {
    out.write(None);
  } else if (value.isBool()) {
    write(Bool, value.toBool());
  } else if (value.isInt()) {
    write(Int, value.toInt());
  } else if (value.isDouble()) {
    write(Float, value.toDouble());
  } else if (value.isComplexDouble()) {
    write(Complex, std::complex<double>(value.toComplexDouble()));
  } else if (value.isString()) {
    write(String, value.toStringRef());
  } else if (value.isDevice()) {
    write(Device, value.toDevice());
  } else if (value.isTuple()) {
    out.write(kind_of(*value.type()));  // This refuses a named tuple, whose names would be lost.
    write_items<c10::IValue>(out, value.toTupleRef().elements());
  } else if (value.isList()) {
    write(List, DeclaredType(value.toList().elementType()));
    write_items<c10::IValue>(out, value.toListRef());
  } else if (value.isGenericDict()) {
    write(Dict, DeclaredType(value.type()));
    out.write_size(value.toGenericDict().size());
    for (const auto& entry : value.toGenericDict()) {
      out.write(entry.key());
      out.write(entry.value());
    }
  } else {
    refuse_ivalue("a value of the kind " + value.tagKind());
  }
}

c10::IValue IValueCodec::decode(Reader& in) {
  using enum ValueKind;
  switch (in.read<ValueKind>()) {
    case None:
      return {};
    case Bool:
      return in.read<bool>();
    case Int:
      return in.read<int64_t>();
    case Float:
      return in.read<double>();
    case Complex:
      return c10::complex<double>(in.read<std::complex<double>>());
    case String:
      return in.read<std::string>();
    case Device:
      return in.read<c10::Device>();
    case Tensor:
      return in.read<at::Tensor>();
    case Tuple:
      return c10::ivalue::Tuple::create(in.read<std::vector<c10::IValue>>());
    case List:
      return read_list(in);
    case Dict:
      return read_dict(in);
    default:
      Reader::fail("an IValue is of an unknown kind");
  }
}

}  // namespace detail
}  // namespace tensorcall
