#include "rnn_model_parallel/corpus.h"

#include <string>
#include <vector>

#include "catch_and_torch.h"
#include "rnn_model_parallel/words.h"
#include "support/checks.h"
#include "support/files.h"

namespace examples::testing {
namespace {

using namespace tensorcall::test;
using Words = std::vector<std::string>;

TEST_CASE("Line ends, byte-order marks, blank lines and spaces change no word", "[examples]") {
  const std::string text = GENERATE(
      as<std::string>(),  //
      "Zoë said \"3.5!\"\nwell...\n", "\uFEFFZoë said \"3.5!\"\r\nwell...\r\n",
      "Zoë said \"3.5!\"\rwell...", "\n \nZoë\u00A0said\t\"3.5!\" \n\n\r\n\uFEFF well...\n\n\x1a");
  CHECK(rnn::split_words(text) ==
        Words{"Zoë", "said", "\"", "3.5", "!", "\"", "<eos>", "well", ".", ".", ".", "<eos>"});
}

TEST_CASE("A text that cannot be learnt from is an error that says why", "[examples]") {
  using namespace std::string_literals;
  const ScratchFolder folder;
  const auto [contents, cause] = GENERATE(table<std::string, std::string>({
      {"", "it is empty"},
      {"\uFEFF\r\n \n", "only white space"},
      {"fine\ncaf\xe9 noir\n", "line 2 is not UTF-8"},
      {"cut off \xe2\x82", "line 1 is not UTF-8"},
      {"overlong \xc0\xaf", "line 1 is not UTF-8"},
      {"\xff\xfeh\0i\0"s, "line 1 is not UTF-8"},
      {"h\0i\0"s, "line 1 is not UTF-8"},
  }));
  write_file(folder / "text", contents);
  CHECK_FAILS(rnn::read_words(folder / "text"), std::runtime_error, folder / "text", cause);
  CHECK_FAILS(rnn::read_words(folder / "."), std::runtime_error, "folder");
  CHECK_FAILS(rnn::make_corpus(Words(99, "few")), std::runtime_error, "too short");
}

TEST_CASE("A corpus learns its words and their frequencies from the training part", "[examples]") {
  Words words;
  for (int i = 0; i < 30; ++i) {
    words.insert(words.end(), {"a", "a", "b"});
  }
  words.insert(words.end(), 10, "new");
  const rnn::Corpus corpus = rnn::make_corpus(words);
  CHECK(corpus.vocabulary == 3);
  CHECK(corpus.training.front().words.narrow(0, 0, 3).flatten().equal(torch::tensor({1, 1, 2})));
  CHECK(
      corpus.training.front().next_words.narrow(0, 0, 3).flatten().equal(torch::tensor({1, 2, 1})));
  // The unknown word has 1 of the 90 + 3 counts.
  CHECK_THAT(corpus.unigram_perplexity, Catch::Matchers::WithinRel(93, 1e-9));
}

}  // namespace
}  // namespace examples::testing
