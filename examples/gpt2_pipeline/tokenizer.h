#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace gpt2 {

using Tokens = std::vector<std::int64_t>;

/// GPT-2's byte-pair encoding.
class Tokenizer {
 public:
  /// Reads the folder's tokenizer.json, or else its vocab.json and merges.txt. Throws, naming the
  /// folder, if they are missing or damaged, or describe another kind of tokenizer.
  explicit Tokenizer(const std::filesystem::path& folder);

  /// Throws, naming the line, if the text is not UTF-8.
  [[nodiscard]] Tokens encode(std::string_view text) const;
  /// Leaves out the numbers that no token has.
  [[nodiscard]] std::string decode(const Tokens& tokens) const;

  /// One more than the highest number of a token.
  [[nodiscard]] std::int64_t size() const { return texts_.rbegin()->first + 1; }

 private:
  struct Merge {
    std::int64_t rank;
    std::int64_t token;
  };

  void encode_word(std::string_view word, Tokens& tokens) const;

  std::map<std::int64_t, std::string> texts_;
  /// The token of each byte, and that of each pair that can be merged.
  Tokens byte_tokens_;
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  /// Tokens such as <|endoftext|>, which are found in the text before it is split into words.
  std::unordered_map<std::string, std::int64_t> special_;
};

}  // namespace gpt2
