#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace rnn {

inline constexpr std::string_view kEndOfLine = "<eos>";

/// Splits UTF-8 text at white space, and punctuation off the ends of words. Each line that has a
/// word ends with `kEndOfLine`. Throws, naming the line, if the text is not UTF-8.
std::vector<std::string> split_words(std::string_view text);

/// The same for a file. One that is missing or has no words is an error that names it.
std::vector<std::string> read_words(const std::filesystem::path& path);

}  // namespace rnn
