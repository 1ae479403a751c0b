#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace gpt2 {

/// What a Hugging Face folder's config.json says. It is a plain struct, so it can be sent.
struct Config {
  std::int64_t vocabulary;
  std::int64_t positions;
  std::int64_t width;
  std::int64_t inner_width;
  std::int64_t layers;
  std::int64_t heads;
  double epsilon;
  double embedding_dropout;
  double attention_dropout;
  double residual_dropout;
  /// It is "tanh" or "none", as `gelu` takes it.
  std::string gelu_approximation;
  bool scales_attention;
  bool scales_attention_by_layer;
  /// Whether the output layer shares the token embedding's weight.
  bool is_tied;
  std::optional<std::int64_t> end_of_text;
};

/// Throws, naming the file and the setting, unless the folder holds a GPT-2 model.
Config read_config(const std::filesystem::path& folder);

}  // namespace gpt2
