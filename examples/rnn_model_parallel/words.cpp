#include "rnn_model_parallel/words.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <stdexcept>

#include "common/text.h"

namespace rnn {
namespace {

constexpr std::string_view kPunctuation = ".,;:!?\"()[]";

/// Takes the first character off `text`, unless it is malformed. So is a NUL, which UTF-16 is full
/// of.
std::optional<char32_t> take_character(std::string_view& text) {
  constexpr std::array<char32_t, 5> kSmallest{0, 1, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text.front());
  const int ones = std::countl_one(lead);
  const auto length = static_cast<std::size_t>(std::max(ones, 1));
  if (ones == 1 || ones > 4 || length > text.size()) {
    return std::nullopt;
  }
  char32_t character = lead & (0x7fU >> ones);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) {
      return std::nullopt;
    }
    character = character << 6U | (next & 0x3fU);
  }
  if (character < kSmallest.at(length) || character > 0x10ffff ||
      (character >= 0xd800 && character <= 0xdfff)) {
    return std::nullopt;
  }
  text.remove_prefix(length);
  return character;
}

bool ends_line(char32_t c) {
  return c == U'\n' || c == U'\r' || c == 0x85 || c == 0x2028 || c == 0x2029;
}

/// Unicode's spaces, control characters and the byte-order mark.
bool is_space(char32_t c) {
  return c <= U' ' || (c >= 0x7f && c <= 0xa0) || c == 0x1680 || (c >= 0x2000 && c <= 0x200b) ||
         c == 0x202f || c == 0x205f || c == 0x3000 || c == 0xfeff;
}

void add_word(std::vector<std::string>& words, std::string_view word) {
  const std::size_t first = std::min(word.find_first_not_of(kPunctuation), word.size());
  const std::size_t end = std::max(word.find_last_not_of(kPunctuation) + 1, first);
  for (const char mark : word.substr(0, first)) {
    words.emplace_back(1, mark);
  }
  if (end > first) {
    words.emplace_back(word.substr(first, end - first));
  }
  for (const char mark : word.substr(end)) {
    words.emplace_back(1, mark);
  }
}

}  // namespace

std::vector<std::string> split_words(std::string_view text) {
  std::vector<std::string> words;
  const char* word_start = text.data();
  const auto end_word = [&](const char* word_end, bool and_line) {
    add_word(words, {word_start, word_end});
    if (and_line && !words.empty() && words.back() != kEndOfLine) {
      words.emplace_back(kEndOfLine);
    }
  };
  for (std::string_view rest = text; !rest.empty();) {
    const char* const here = rest.data();
    const std::optional<char32_t> character = take_character(rest);
    if (!character) {
      const auto line = 1 + std::ranges::count(text.substr(0, text.size() - rest.size()), '\n');
      throw std::runtime_error("line " + std::to_string(line) +
                               " is not UTF-8 text; save the file in that encoding");
    }
    if (ends_line(*character) || is_space(*character)) {
      end_word(here, ends_line(*character));
      word_start = rest.data();
    }
  }
  end_word(text.data() + text.size(), true);
  return words;
}

std::vector<std::string> read_words(const std::filesystem::path& path) try {
  std::vector<std::string> words = split_words(examples::file_contents(path));
  if (words.empty()) {
    throw std::runtime_error("it is empty, or holds only white space");
  }
  return words;
} catch (const std::runtime_error& error) {
  throw std::runtime_error("cannot learn from \"" + path.string() + "\": " + error.what());
}

}  // namespace rnn
