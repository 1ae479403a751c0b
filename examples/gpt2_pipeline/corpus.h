#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gpt2_pipeline/tokenizer.h"

namespace gpt2 {

/// Rows of tokens, and the tokens that follow them.
struct Batch {
  at::Tensor tokens;
  at::Tensor next_tokens;
};

/// A text cut into rows of one length. The last twentieth of them, but at most 32, is held out.
class Corpus {
 public:
  /// Throws, naming the file, if it cannot be read, is not UTF-8, or does not fill two rows.
  Corpus(const std::filesystem::path& path, const Tokenizer& tokenizer, std::int64_t row_length,
         std::int64_t batch_size, std::uint32_t seed);

  /// Each epoch has its own order. A batch depends on its step alone, so a run can resume anywhere.
  Batch batch_for(std::int64_t step);
  [[nodiscard]] std::vector<Batch> held_out() const;

  [[nodiscard]] const at::Tensor& tokens() const { return tokens_; }
  /// Words for all that decides the batches.
  [[nodiscard]] const std::string& description() const { return description_; }

 private:
  at::Tensor tokens_;
  /// Each row has one token more than the model is given.
  at::Tensor training_rows_;
  at::Tensor held_out_rows_;
  std::int64_t batch_size_;
  std::uint32_t seed_;
  std::string description_;

  std::int64_t epoch_ = -1;
  std::vector<std::int64_t> order_;
};

}  // namespace gpt2
