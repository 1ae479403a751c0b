#include <csignal>
#include <filesystem>
#include <sys/wait.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/files/safetensors.h>

#include "common/text.h"
#include "examples/runs.h"
#include "gpt2_pipeline/config.h"
#include "gpt2_pipeline/tokenizer.h"
#include "support/checks.h"
#include "support/files.h"

namespace examples::testing {
namespace tiny_gpt2 {
namespace {

using namespace tensorcall::test;
using tensorcall::read_safetensors;

const std::string kModel = DATA_FOLDER "/gpt2";
const std::string kText = kModel + "/text.txt";

at::Tensor expected(const std::string& name) {
  return read_safetensors(kModel + "/expected.safetensors")[name];
}

gpt2::Tokens expected_tokens(const std::string& name) {
  const at::Tensor tokens = expected(name);
  return {tokens.data_ptr<int64_t>(), tokens.data_ptr<int64_t>() + tokens.numel()};
}

Command training(const std::string& output, const Command& more, const std::string& text = kText) {
  const std::string length = std::to_string((expected("tokens").numel() - 1) / 6);
  Command command{GPT2_PROGRAM, "--model", kModel, "--data", text, "--output", output};
  command.insert(command.end(), {"--sequence-length", length, "--batch-size", "5"});
  command.insert(command.end(), {"--micro-batches", "3", "--learning-rate", "0.01"});
  command.insert(command.end(), {"--log-interval", "1", "--threads", "1"});
  command.insert(command.end(), more.begin(), more.end());
  return command;
}

TEST_CASE("GPT-2's tokenizer gives the ids of transformers, from either kind of file",
          "[examples]") {
  const ScratchFolder older;
  write_file(older / "vocab.json", "\xef\xbb\xbf" + read_file(kModel + "/vocab.json"));
  std::string merges = "\xef\xbb\xbf";
  for (const char letter : read_file(kModel + "/merges.txt")) {
    merges += letter == '\n' ? std::string(" \r\n") : std::string(1, letter);
  }
  write_file(older / "merges.txt", merges);

  const gpt2::Tokenizer tokenizer(GENERATE_COPY(true, false) ? kModel : older / "");
  const std::string text = read_file(kText);
  CHECK(tokenizer.encode(text) == expected_tokens("tokens"));
  CHECK(tokenizer.decode(expected_tokens("tokens")) == text);
  CHECK(tokenizer.encode("").empty());
  const std::string long_word(200'000, 'a');
  CHECK(tokenizer.decode(tokenizer.encode(long_word)) == long_word);
  CHECK_FAILS(tokenizer.encode("fine\ncaf\xe9"), std::runtime_error, "line 2", "UTF-8");
  CHECK_FAILS(tokenizer.encode({"a\0b\0", 4}), std::runtime_error, "line 1", "UTF-8");
}

TEST_CASE("A folder that is not GPT-2's is refused, with the file and the setting", "[examples]") {
  const ScratchFolder folder;
  CHECK_FAILS(gpt2::Tokenizer(folder / ""), std::runtime_error, "tokenizer.json");
  CHECK_FAILS(gpt2::read_config(folder / ""), std::runtime_error, "config.json", "No such file");
  const auto [text, fault] =
      GENERATE(table<std::string, std::string>({{R"({"model_type": "llama"})", "llama"},
                                                {R"({"n_head": 7})", "must divide"},
                                                {R"({"n_layer": -1})", "n_layer"},
                                                {R"({"n_embd": "wide"})", "wrong type"},
                                                {R"({"n_embd": )", "parse error"}}));
  write_file(folder / "config.json", text);
  CHECK_FAILS(gpt2::read_config(folder / ""), std::runtime_error, "config.json", fault);
}

TEST_CASE("gpt2_pipeline trains as transformers does, and exports the result", "[examples]") {
  const ScratchFolder folder;
  std::string text = "\xef\xbb\xbf";  // The text is saved as on Windows.
  for (const char letter : read_file(kText)) {
    text += letter == '\n' ? std::string("\r\n") : std::string(1, letter);
  }
  write_file(folder / "text", text);
  const Command split = GENERATE(Command{"--world-size", "1"}, Command{"--world-size", "3"});
  const Finished run = run_to_target(training(
      folder / "out", {"--steps", "5", "--no-dropout", split[0], split[1]}, folder / "text"));
  for (int step = 1; step <= 5; ++step) {
    CHECK_THAT(run.figure("step " + std::to_string(step) + R"( of 5: loss ([\d.]+))"),
               Catch::Matchers::WithinAbs(expected("losses")[step - 1].item<double>(), 2e-4));
  }
  CHECK_THAT(run.figure(R"(Held-out loss ([\d.]+) after)"),
             Catch::Matchers::WithinAbs(expected("held_out_loss").item<double>(), 2e-4));
  const tensorcall::StateDict tuned = read_safetensors(folder / "out");
  CHECK(tuned["transformer.wte.weight"].allclose(expected("embedding"), 0, 1e-4));
  CHECK(tuned.size() == read_safetensors(kModel).size());
  CHECK(read_file(folder / "out/config.json") == read_file(kModel + "/config.json"));
}

TEST_CASE("gpt2_pipeline generates with its caches what transformers does without", "[examples]") {
  const Finished run = run_to_target({GPT2_PROGRAM, "--model", kModel, "--prompt", "The tide",
                                      "--new-tokens", "8", "--temperature", "0"});
  const std::string text = gpt2::Tokenizer(kModel).decode(expected_tokens("generated"));
  REQUIRE(text.find('\n') == std::string::npos);
  CHECK(run.output == tensorcall::printable(text) + "\n");
}

TEST_CASE("gpt2_pipeline resumes after a kill, and ends bit for bit as an unbroken run does",
          "[examples]") {
  const ScratchFolder folder;
  const Command flags{"--steps", "60", "--save-every", "2", "--recompute"};
  run_to_target(training(folder / "unbroken", {"--steps", "60"}));
  {
    Program first(training(folder / "broken", flags));
    first.wait_for_output("step 5 of");  // It has waited for the checkpoint of step 2.
    ::kill(-first.id(), SIGKILL);
    first.finish();
    while (::wait(nullptr) > 0) {  // Its workers have become this process's children.
    }
  }
  const Finished second = run_to_target(training(folder / "broken", flags));
  CHECK(second.figure(R"(Resuming after step (\d+))") >= 2);
  const bool is_same = read_file(folder / "broken/model.safetensors") ==
                       read_file(folder / "unbroken/model.safetensors");
  CHECK(is_same);

  const Finished wider =
      run_to_target(training(folder / "broken", {"--steps", "61", "--world-size", "3"}));
  CHECK(wider.figure(R"(Resuming after step (\d+))") == 60);
  check_fails_with(training(folder / "broken", {"--seed", "2"}), 1, "is of another run");
}

TEST_CASE("gpt2_pipeline refuses input that it cannot use", "[examples]") {
  const ScratchFolder folder;
  write_file(folder / "short", "Hello");
  check_fails_with({GPT2_PROGRAM, "--model", kModel}, 2, "--data", "--prompt");
  check_fails_with(training(folder / "out", {"--world-size", "1"}, folder / "short"), 1, "short",
                   "two rows");
  std::filesystem::copy(kModel, folder / "own");
  check_fails_with({GPT2_PROGRAM, "--world-size", "1", "--model", folder / "own", "--data", kText,
                    "--sequence-length", "8", "--output", folder / "own/."},
                   1, "own folder");
}

}  // namespace
}  // namespace tiny_gpt2
}  // namespace examples::testing
