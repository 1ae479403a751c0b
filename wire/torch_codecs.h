#pragma once

#include <concepts>
#include <utility>

#include <tensorcall/wire/container_codecs.h>

// libtorch's own value types. Most are only declared here, because their headers are slow to
// compile. Each codec is chosen by a concept, so a program's own codec for the type wins over it.

namespace c10 {
struct IValue;
template <class Key, class Value>
class Dict;
}  // namespace c10

namespace torch {
template <class Key, class Value>
class OrderedDict;
namespace data {
template <class Data, class Target>
struct Example;
}
}  // namespace torch

namespace tensorcall {
namespace detail {

struct ScalarCodec {
  static constexpr std::string_view name = "scalar";
  static void encode(Writer& out, const at::Scalar& value);
  static at::Scalar decode(Reader& in);
};

struct IValueCodec {
  static constexpr std::string_view name = "ivalue";
  static void encode(Writer& out, const c10::IValue& value);
  static c10::IValue decode(Reader& in);
};

/// Both of libtorch's dictionaries travel as a map does, in the order of their entries.
template <class Dict, class Key, class Value>
struct DictCodec {
  using Parts = TypeList<std::pair<Key, Value>>;
  static constexpr std::string_view name = "map";

  static void encode(Writer& out, const Dict& dict) {
    out.write_size(dict.size());
    for (const auto& entry : dict) {
      write_item(out, std::pair<Key, Value>(entry.key(), entry.value()));
    }
  }
  static Dict decode(Reader& in) {
    Dict dict;
    for (size_t count = in.read_count(); count > 0; --count) {
      auto [key, value] = read_item<std::pair<Key, Value>>(in);
      if (dict.contains(key)) {
        Reader::fail("a dictionary has a key twice");
      }
      dict.insert(std::move(key), std::move(value));
    }
    return dict;
  }
};

template <class T>
struct TorchCodec {};

template <class Key, class Value>
  requires(!std::same_as<Value, c10::IValue>)  // Only an IValue knows the types of such a one.
struct TorchCodec<c10::Dict<Key, Value>> : DictCodec<c10::Dict<Key, Value>, Key, Value> {};

template <class Key, class Value>
struct TorchCodec<torch::OrderedDict<Key, Value>>
    : DictCodec<torch::OrderedDict<Key, Value>, Key, Value> {};

template <class Data, class Target>
struct TorchCodec<torch::data::Example<Data, Target>> {
  using Example = torch::data::Example<Data, Target>;
  using Parts = TypeList<Data, Target>;
  static constexpr std::string_view name = "example";
  static auto fields(auto& example) { return std::tie(example.data, example.target); }
  static void encode(Writer& out, const Example& example) {
    out.write(example.data);
    out.write(example.target);
  }
  static Example decode(Reader& in) { return Example{in.read<Data>(), in.read<Target>()}; }
};

template <class Data>
struct TorchCodec<torch::data::Example<Data, void>> {
  using Example = torch::data::Example<Data, void>;
  using Parts = TypeList<Data>;
  static constexpr std::string_view name = "example";
  static auto fields(auto& example) { return std::tie(example.data); }
  static void encode(Writer& out, const Example& example) { out.write(example.data); }
  static Example decode(Reader& in) { return Example(in.read<Data>()); }
};

template <class T>
  requires(std::same_as<T, c10::Half> || std::same_as<T, c10::BFloat16>)
struct TorchCodec<T> {
  static constexpr std::string_view name = std::same_as<T, c10::Half> ? "f16" : "bf16";
  static void encode(Writer& out, T value) { out.write(value.x); }
  static T decode(Reader& in) { return T(in.read<uint16_t>(), T::from_bits()); }
};

template <>
struct TorchCodec<at::Scalar> : ScalarCodec {};
template <>
struct TorchCodec<c10::IValue> : IValueCodec {};

template <class T>
concept TorchValue = requires { TorchCodec<T>::name; };

}  // namespace detail

template <detail::TorchValue T>
struct Codec<T> : detail::TorchCodec<T> {};

}  // namespace tensorcall
