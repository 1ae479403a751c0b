#pragma once

#include <array>
#include <bit>
#include <complex>
#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>

#include <tensorcall/base/time.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall {
namespace detail {

/// A number that is sent as it lies in memory, and for which any bits are a value.
template <class T>
concept Number =
    (std::integral<T> || std::floating_point<T>) && !std::same_as<T, bool> && sizeof(T) <= 8;

template <Number T>
constexpr std::string_view number_name() {
  constexpr std::array<std::string_view, 4> kSigned{"i8", "i16", "i32", "i64"};
  constexpr std::array<std::string_view, 4> kUnsigned{"u8", "u16", "u32", "u64"};
  if constexpr (std::same_as<T, char>) {
    return "char";  // Whether it is signed depends on the processor.
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == 4 ? "f32" : "f64";
  } else {
    return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
  }
}

/// This matches `std::filesystem::path` without its header, which is slow to compile.
template <class T>
concept FilePath = requires(const T& path) {
  T::preferred_separator;
  path.lexically_normal();
};

template <class T>
concept TimePoint =
    std::same_as<T, std::chrono::time_point<typename T::clock, typename T::duration>>;

}  // namespace detail

template <detail::Number T>
struct Codec<T> {
  static constexpr std::string_view name = detail::number_name<T>();
  static void encode(Writer& out, T value) { out.write_bytes(&value, sizeof value); }
  static T decode(Reader& in) {
    T value{};
    in.read_bytes(&value, sizeof value);
    return value;
  }
};

template <>
struct Codec<bool> {
  static constexpr std::string_view name = "bool";
  static void encode(Writer& out, bool value) { out.write(static_cast<uint8_t>(value)); }
  static bool decode(Reader& in) {
    const auto byte = in.read<uint8_t>();
    if (byte > 1) {
      Reader::fail("a bool is neither 0 nor 1");
    }
    return byte == 1;
  }
};

template <class T>
  requires std::is_enum_v<T>
struct Codec<T> {
  using Underlying = std::underlying_type_t<T>;
  using Parts = detail::TypeList<Underlying>;
  static constexpr std::string_view name = "enum";
  static void encode(Writer& out, T value) { out.write(static_cast<Underlying>(value)); }
  static T decode(Reader& in) { return static_cast<T>(in.read<Underlying>()); }
};

template <>
struct Codec<std::string> {
  static constexpr std::string_view name = "string";
  static void encode(Writer& out, std::string_view text) {
    out.write_size(text.size());
    out.write_bytes(text.data(), text.size());
  }
  static std::string decode(Reader& in) { return std::string(in.view(in.read_count())); }
};

template <class T>
struct Codec<std::complex<T>> {
  using Parts = detail::TypeList<T>;
  static constexpr std::string_view name = "complex";
  static void encode(Writer& out, const std::complex<T>& value) {
    out.write(value.real());
    out.write(value.imag());
  }
  static std::complex<T> decode(Reader& in) { return {in.read<T>(), in.read<T>()}; }
};

template <class Rep, class Period>
struct Codec<std::chrono::duration<Rep, Period>> {
  using Type = std::chrono::duration<Rep, Period>;
  static std::string make_name() {
    return detail::compose_name("duration", {detail::wire_name<Rep>(), std::to_string(Period::num),
                                             std::to_string(Period::den)});
  }
  static void encode(Writer& out, Type value) { out.write(value.count()); }
  static Type decode(Reader& in) { return Type(in.read<Rep>()); }
};

template <detail::TimePoint T>
struct Codec<T> {
  static std::string make_name() {
    return detail::compose_name(
        "time", {detail::cpp_name<typename T::clock>(), detail::wire_name<typename T::duration>()});
  }
  static void encode(Writer& out, T value) { out.write(value.time_since_epoch()); }
  static T decode(Reader& in) { return T(in.read<typename T::duration>()); }
};

template <detail::FilePath T>
struct Codec<T> {
  static constexpr std::string_view name = "path";
  static void encode(Writer& out, const T& path) { out.write(path.string()); }
  static T decode(Reader& in) { return T(in.read<std::string>()); }
};

}  // namespace tensorcall
