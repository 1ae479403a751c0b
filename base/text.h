#pragma once

#include <string>
#include <string_view>
#include <typeinfo>

namespace tensorcall::detail {

inline std::string to_hex(unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte >> 4U], kDigits[byte & 0xfU]};
}

/// Looks again at what a replacement has made, so `to` must not contain `from`.
inline void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
    text.replace(at, from.size(), to);
  }
}

/// The same text from any demangler.
std::string demangled_name(const std::type_info& type);

}  // namespace tensorcall::detail
