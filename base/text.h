#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <typeinfo>

#include <c10/util/Type.h>

namespace tensorcall::detail {

inline std::string to_hex(unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte >> 4U], kDigits[byte & 0xfU]};
}

/// Each replacement is searched again, so `to` must not contain `from`.
inline void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
    text.replace(at, from.size(), to);
  }
}

/// Returns a type's name, spelled alike under any demangler.
inline std::string demangled_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  replace_all(name, "> >", ">>");
  return name;
}

/// Computes FNV-1a. The values cross the wire, so unlike std::hash's they depend on no compiler.
constexpr uint64_t stable_hash(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) {
    hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  }
  return hash;
}

}  // namespace tensorcall::detail
