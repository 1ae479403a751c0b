#include "gpt2_pipeline/tokenizer.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <queue>
#include <sstream>
#include <stdexcept>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <nlohmann/json.hpp>
#include <pcre2.h>

#include "common/text.h"

namespace gpt2 {
namespace {

using nlohmann::json;

/// A tokenizer as its files have it. They spell each byte as a printable character.
struct TokenizerFiles {
  std::unordered_map<std::string, std::int64_t> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;
  std::unordered_map<std::string, std::int64_t> special;
};

/// By byte. A visible Latin-1 character spells itself, and the others count up from U+0100.
std::vector<std::string> byte_spellings() {
  std::vector<std::string> spellings;
  for (unsigned byte = 0, next = 0x100; byte < 0x100; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const unsigned code = is_visible ? byte : next++;
    spellings.push_back(code < 0x80 ? std::string{static_cast<char>(code)}
                                    : std::string{static_cast<char>(0xc0 | code >> 6U),
                                                  static_cast<char>(0x80 | (code & 0x3fU))});
  }
  return spellings;
}

std::pair<std::string, std::string> parse_merge(const std::string& line) {
  const std::size_t space = line.find(' ');
  if (space == std::string::npos) {
    throw std::runtime_error("the merge \"" + line.substr(0, 80) + "\" is not two tokens");
  }
  return {line.substr(0, space), examples::trimmed(line.substr(space))};
}

TokenizerFiles read_tokenizer_json(const std::filesystem::path& path) {
  const json file = json::parse(examples::file_contents(path));
  const json& splitter = file.at("pre_tokenizer");
  if (!splitter.is_object() || splitter.value("type", "") != "ByteLevel" ||
      splitter.value("add_prefix_space", false) || !file.value("normalizer", json()).is_null()) {
    throw std::runtime_error("it does not split text as GPT-2 does");
  }
  TokenizerFiles files;
  file.at("model").at("vocab").get_to(files.vocabulary);
  for (const json& merge : file.at("model").at("merges")) {
    files.merges.push_back(merge.is_string() ? parse_merge(merge.get<std::string>())
                                             : merge.get<std::pair<std::string, std::string>>());
  }
  for (const json& token : file.value("added_tokens", json::array())) {
    files.special.emplace(token.at("content"), token.at("id"));
  }
  return files;
}

TokenizerFiles read_vocabulary_and_merges(const std::filesystem::path& folder) {
  TokenizerFiles files;
  json::parse(examples::file_contents(folder / "vocab.json")).get_to(files.vocabulary);
  std::istringstream lines(examples::plain_text(examples::file_contents(folder / "merges.txt")));
  for (std::string line; std::getline(lines, line);) {
    if (line = examples::trimmed(line); !line.empty() && !line.starts_with("#version")) {
      files.merges.push_back(parse_merge(line));
    }
  }
  if (const auto added = folder / "added_tokens.json"; std::filesystem::exists(added)) {
    json::parse(examples::file_contents(added)).get_to(files.special);
  }
  if (const auto end = files.vocabulary.find("<|endoftext|>"); end != files.vocabulary.end()) {
    files.special.insert(*end);
  }
  return files;
}

TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder) {
  if (const auto path = folder / "tokenizer.json"; std::filesystem::exists(path)) {
    return read_tokenizer_json(path);
  }
  if (std::filesystem::exists(folder / "vocab.json") &&
      std::filesystem::exists(folder / "merges.txt")) {
    return read_vocabulary_and_merges(folder);
  }
  throw std::runtime_error("it has neither tokenizer.json, nor vocab.json and merges.txt");
}

/// Splits text into the words within which bytes may be merged.
class WordSplitter {
 public:
  /// Throws if the text is not UTF-8. A NUL counts as that too, since UTF-16 is full of them.
  void check(std::string_view text) const {
    const int code = match(text, 0, 0);
    const bool is_malformed = code <= PCRE2_ERROR_UTF8_ERR1 && code >= PCRE2_ERROR_UTF8_ERR21;
    const std::size_t fault =
        std::min(is_malformed ? pcre2_get_startchar(match_.get()) : text.npos, text.find('\0'));
    if (fault != text.npos) {
      const auto line = 1 + std::ranges::count(text.substr(0, fault), '\n');
      throw std::runtime_error("line " + std::to_string(line) +
                               " is not UTF-8 text; save the file in that encoding");
    }
  }

  /// Returns where the word that starts at `start` of checked text ends.
  [[nodiscard]] std::size_t word_end(std::string_view text, std::size_t start) const {
    if (const int code = match(text, start, PCRE2_NO_UTF_CHECK); code < 0) {
      throw std::runtime_error("PCRE2 cannot split the text: error " + std::to_string(code));
    }
    return pcre2_get_ovector_pointer(match_.get())[1];
  }

 private:
  static pcre2_code* compile() {
    const char* const pattern =
        R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+)"
        R"(|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern), PCRE2_ZERO_TERMINATED,
                                     PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
    if (code == nullptr) {
      throw std::runtime_error("splitting words needs PCRE2 10.40 or newer, with Unicode");
    }
    return code;
  }

  [[nodiscard]] int match(std::string_view text, std::size_t start, std::uint32_t options) const {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                       options, match_.get(), nullptr);
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_{compile(), &pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_{
      pcre2_match_data_create(1, nullptr), &pcre2_match_data_free};
};

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder) try {
  TokenizerFiles files = read_tokenizer_files(folder);
  const auto token_of = [&](const std::string& spelling) {
    const auto found = files.vocabulary.find(spelling);
    if (found == files.vocabulary.end()) {
      throw std::runtime_error("the vocabulary lacks \"" + spelling.substr(0, 80) + '"');
    }
    return found->second;
  };
  for (const std::string& spelling : byte_spellings()) {
    texts_[token_of(spelling)] = std::string(1, static_cast<char>(byte_tokens_.size()));
    byte_tokens_.push_back(token_of(spelling));
  }
  for (const auto& [first, second] : files.merges) {
    const std::pair pair(token_of(first), token_of(second));
    const Merge merge{std::ssize(merges_), token_of(first + second)};
    if (!texts_.contains(pair.first) || !texts_.contains(pair.second)) {
      throw std::runtime_error("a merge uses a token that no earlier merge makes");
    }
    merges_.emplace(pair, merge);
    texts_.emplace(merge.token, texts_[pair.first] + texts_[pair.second]);
  }
  special_ = std::move(files.special);
  special_.erase("");
  for (const auto& [text, token] : special_) {
    texts_[token] = text;
  }
  if (texts_.begin()->first < 0 || texts_.rbegin()->first >= 1 << 24) {
    throw std::runtime_error("a token's number is out of range");
  }
} catch (const std::exception& error) {
  throw std::runtime_error("cannot use the tokenizer in \"" + folder.string() +
                           "\": " + error.what());
}

Tokens Tokenizer::encode(std::string_view text) const {
  const WordSplitter splitter;
  splitter.check(text);
  // Where special tokens start. Of several at one place, the longest counts.
  std::map<std::size_t, std::pair<std::size_t, std::int64_t>> specials{{text.size(), {}}};
  for (const auto& [special, token] : special_) {
    for (auto at = text.find(special); at != text.npos; at = text.find(special, at + 1)) {
      specials[at] = std::max(specials[at], std::pair(special.size(), token));
    }
  }
  Tokens tokens;
  std::size_t start = 0;
  for (const auto& [end, special] : specials) {
    if (end < start) {
      continue;
    }
    while (start < end) {
      const std::size_t word_end = splitter.word_end(text.substr(0, end), start);
      encode_word(text.substr(start, word_end - start), tokens);
      start = word_end;
    }
    if (const auto [length, token] = special; length > 0) {
      tokens.push_back(token);
      start += length;
    }
  }
  return tokens;
}

// The pair of the lowest rank is merged first. A heap keeps that cheap even in a very long word.
void Tokenizer::encode_word(std::string_view word, Tokens& tokens) const {
  constexpr std::int64_t kGone = -1;
  struct Part {
    std::int64_t token;
    std::int64_t before;
    std::int64_t after;
  };
  std::vector<Part> parts;
  for (const char byte : word) {
    const std::int64_t place = std::ssize(parts);
    parts.push_back({byte_tokens_[static_cast<unsigned char>(byte)], place - 1, place + 1});
  }
  const auto merge_at = [&](std::int64_t place) -> const Merge* {
    if (place < 0 || parts[place].after == std::ssize(parts)) {
      return nullptr;
    }
    const auto found = merges_.find({parts[place].token, parts[parts[place].after].token});
    return found == merges_.end() ? nullptr : &found->second;
  };
  using RankAndPlace = std::pair<std::int64_t, std::int64_t>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> candidates;
  const auto consider = [&](std::int64_t place) {
    if (const Merge* merge = merge_at(place)) {
      candidates.emplace(merge->rank, place);
    }
  };
  for (std::int64_t place = 0; place < std::ssize(parts); ++place) {
    consider(place);
  }
  while (!candidates.empty()) {
    const auto [rank, place] = candidates.top();
    candidates.pop();
    if (const Merge* merge = merge_at(place); merge != nullptr && merge->rank == rank) {
      Part& part = parts[place];
      part.token = merge->token;
      parts[part.after].token = kGone;
      part.after = parts[part.after].after;
      if (part.after < std::ssize(parts)) {
        parts[part.after].before = place;
      }
      consider(part.before);
      consider(place);
    }
  }
  for (std::int64_t place = 0; place < std::ssize(parts); place = parts[place].after) {
    tokens.push_back(parts[place].token);
  }
}

std::string Tokenizer::decode(const Tokens& tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) {
    if (const auto found = texts_.find(token); found != texts_.end()) {
      text += found->second;
    }
  }
  return text;
}

}  // namespace gpt2
