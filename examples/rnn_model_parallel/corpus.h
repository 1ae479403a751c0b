#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace rnn {

/// Word numbers of shape [time, streams]. Each stream goes on in the next batch.
struct Batch {
  at::Tensor words;
  at::Tensor next_words;
};

struct Corpus {
  /// The commonest training words, and one number for all others.
  std::int64_t vocabulary = 0;
  std::int64_t training_words = 0;
  std::int64_t held_out_words = 0;
  std::vector<Batch> training;
  std::vector<Batch> held_out;
  /// That of the training words' frequencies, with one added to each count, on `held_out`.
  double unigram_perplexity = 0;
};

/// Holds out the last tenth of the words. Throws if there are too few.
Corpus make_corpus(const std::vector<std::string>& words);

/// Calls `mean_loss` on each batch in order, and returns the perplexity over all their words.
double perplexity_of(const std::vector<Batch>& batches,
                     const std::function<double(const Batch&)>& mean_loss);

}  // namespace rnn
