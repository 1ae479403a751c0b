#include <algorithm>
#include <string_view>

#include <tensorcall/base/error.h>
#include <tensorcall/base/text.h>
#include <tensorcall/monitor/quoting.h>

namespace tensorcall::detail {
namespace {

/// Of the character that the text starts with. Zero if that is not UTF-8.
size_t character_length(std::string_view text) {
  const auto at = [&](size_t index) { return static_cast<unsigned char>(text[index]); };
  const unsigned lead = at(0);
  if (lead < 0x80) {
    return 1;
  }
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) {
    return 0;
  }
  // These rule out overlong forms, surrogates and what lies beyond Unicode.
  const unsigned least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  const auto continues = [](char byte) { return static_cast<unsigned char>(byte) >> 6U == 2; };
  return at(1) >= least && at(1) <= most &&
                 std::ranges::all_of(text.substr(1, length - 1), continues)
             ? length
             : 0;
}

}  // namespace

std::string quote(const std::string& text) {
  const std::string plain = printable(text);
  std::string literal = "\"";
  for (std::string_view rest = plain; !rest.empty();) {
    const auto first = static_cast<unsigned char>(rest.front());
    const size_t length = character_length(rest);
    if (length == 0) {
      literal += R"(\\x)" + to_hex(first);
    } else {
      literal += first == '"' || first == '\\' ? "\\" : "";
      literal += rest.substr(0, length);
    }
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return literal + '"';
}

}  // namespace tensorcall::detail
