#include "gpt2_pipeline/corpus.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

#include <ATen/ops/tensor.h>

#include "common/text.h"

namespace gpt2 {
namespace {

Batch batch_of(const at::Tensor& rows) {
  return {rows.slice(1, 0, -1).contiguous(), rows.slice(1, 1).contiguous()};
}

std::uint32_t checksum_of(const Tokens& tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), 0U, [](auto sum, std::int64_t token) {
    return sum * 1'000'003U + static_cast<std::uint32_t>(token);
  });
}

}  // namespace

Corpus::Corpus(const std::filesystem::path& path, const Tokenizer& tokenizer,
               std::int64_t row_length, std::int64_t batch_size, std::uint32_t seed) try
    : batch_size_(batch_size), seed_(seed) {
  const Tokens tokens = tokenizer.encode(examples::plain_text(examples::file_contents(path)));
  if (std::ssize(tokens) <= 2 * row_length) {
    throw std::runtime_error(c10::str("it has ", examples::counted(tokens.size(), "token"),
                                      ", and two rows take ", 2 * row_length + 1,
                                      "; use a longer text, or a lower --sequence-length"));
  }
  tokens_ = at::tensor(tokens);
  const at::Tensor rows = tokens_.unfold(0, row_length + 1, row_length);
  const std::int64_t held_out = std::clamp<std::int64_t>(rows.size(0) / 20, 1, 32);
  training_rows_ = rows.slice(0, 0, -held_out);
  held_out_rows_ = rows.slice(0, -held_out);
  description_ =
      c10::str(examples::counted(tokens.size(), "token"), " (checksum ", checksum_of(tokens),
               ") in batches of ", batch_size, " x ", row_length, " with seed ", seed);
} catch (const std::runtime_error& error) {
  throw std::runtime_error("cannot learn from \"" + path.string() + "\": " + error.what());
}

Batch Corpus::batch_for(std::int64_t step) {
  const std::int64_t rows = training_rows_.size(0);
  std::vector<std::int64_t> chosen;
  for (std::int64_t place = step * batch_size_; place < (step + 1) * batch_size_; ++place) {
    if (epoch_ != place / rows) {
      epoch_ = place / rows;
      order_.resize(rows);
      std::iota(order_.begin(), order_.end(), 0);
      std::seed_seq seeds{seed_, static_cast<std::uint32_t>(epoch_)};
      std::shuffle(order_.begin(), order_.end(), std::mt19937(seeds));
    }
    chosen.push_back(order_[place % rows]);
  }
  return batch_of(training_rows_.index_select(0, at::tensor(chosen)));
}

std::vector<Batch> Corpus::held_out() const {
  std::vector<Batch> batches;
  std::ranges::transform(held_out_rows_.split(batch_size_), std::back_inserter(batches), batch_of);
  return batches;
}

}  // namespace gpt2
