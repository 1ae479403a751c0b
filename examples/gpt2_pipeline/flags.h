#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/command_line.h"

namespace gpt2 {

struct Flags : examples::CommonFlags {
  std::optional<std::filesystem::path> model;
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> output;
  std::optional<std::filesystem::path> dump;
  int steps = 100;
  int batch_size = 8;
  int sequence_length = 128;
  int micro_batches = 8;
  double learning_rate = 5e-5;
  bool no_dropout = false;
  bool recompute = false;
  int save_every = 25;
  int log_interval = 10;
  int threads = 0;
  std::string prompt;
  int new_tokens = 40;
  double temperature = 0.7;
};

inline examples::CommandLine command_line_for(Flags& flags) {
  examples::CommandLine line("gpt2_pipeline",
                             "Fine-tunes a GPT-2 model on a text, or continues a prompt. Each rank "
                             "holds a stage of the model, and rank 0 also drives.",
                             flags, {.min = 1, .max = 64});
  line.add_folder("--model", flags.model, "A Hugging Face folder, such as distilgpt2's");
  line.add_input("--data", flags.data, "The UTF-8 text to train on");
  line.add_folder("--output", flags.output,
                  "Gets the tuned model, and a checkpoint to resume from");
  line.add_number("--steps", flags.steps, {.min = 1}, "Batches to train on, in all runs together");
  line.add_number("--batch-size", flags.batch_size, {.min = 1, .max = 65536}, "Rows in a batch");
  line.add_number("--sequence-length", flags.sequence_length, {.min = 1}, "Tokens in a row");
  line.add_number("--micro-batches", flags.micro_batches, {.min = 1},
                  "Pieces that each batch is cut into");
  line.add_number("--learning-rate", flags.learning_rate, {.min = 0, .max = 1},
                  "The peak of the schedule");
  line.add_switch("--no-dropout", flags.no_dropout, "Ignore the dropout rates in config.json");
  line.add_switch("--recompute", flags.recompute, "Recompute activations, to save memory");
  line.add_number("--save-every", flags.save_every, {.min = 1}, "Steps between checkpoints");
  line.add_number("--log-interval", flags.log_interval, {.min = 1},
                  "Steps between lines of output");
  line.add_number("--threads", flags.threads, {.min = 0, .max = 1024},
                  "Threads a rank computes on; 0 shares this host's cores among all ranks");
  line.add_output(
      "--dump", flags.dump,
      "Write the text's tokens, the first batches and their first logits as safetensors");
  line.add_text("--prompt", flags.prompt, {}, "A text to continue, after any training");
  line.add_number("--new-tokens", flags.new_tokens, {.min = 1}, "The most tokens to generate");
  line.add_number("--temperature", flags.temperature, {.min = 0, .max = 100},
                  "How freely tokens are drawn; 0 takes the likeliest");
  line.add_rule([&] { return !flags.model; }, "--model must name a Hugging Face GPT-2 folder");
  line.add_rule([&] { return !flags.data && flags.prompt.empty(); },
                "give --data to train, or --prompt to generate");
  line.add_rule([&] { return flags.data.has_value() != flags.output.has_value(); },
                "--data and --output go together");
  line.add_rule([&] { return flags.dump && !flags.data; }, "--dump needs --data");
  return line;
}

}  // namespace gpt2
