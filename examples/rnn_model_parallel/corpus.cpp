#include "rnn_model_parallel/corpus.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <stdexcept>
#include <string_view>
#include <unordered_map>

#include <ATen/ops/tensor.h>

namespace rnn {
namespace {

constexpr std::int64_t kFewestWords = 100;
constexpr std::size_t kLargestVocabulary = 10'000;
constexpr std::int64_t kTimeSteps = 20;
constexpr std::int64_t kMostStreams = 16;
constexpr std::int64_t kFewestBatches = 100;

using Numbers = std::unordered_map<std::string_view, std::int64_t>;

/// Numbers words from 1. Those seen once are left out, which teaches the model to expect new ones.
Numbers number_words(std::span<const std::string> words) {
  std::map<std::string_view, std::int64_t> counts;
  for (const std::string& word : words) {
    ++counts[word];
  }
  counts.erase("<unk>");  // Some corpora have already marked their rare words.
  std::vector<std::pair<std::string_view, std::int64_t>> ranked(counts.begin(), counts.end());
  std::ranges::stable_sort(ranked, [](auto a, auto b) { return a.second > b.second; });

  Numbers numbers;
  for (const auto& [word, count] : ranked) {
    if (count > 1 && numbers.size() + 1 < kLargestVocabulary) {
      numbers.emplace(word, numbers.size() + 1);
    }
  }
  return numbers;
}

at::Tensor encode(std::span<const std::string> words, const Numbers& numbers) {
  std::vector<std::int64_t> encoded;
  encoded.reserve(words.size());
  for (const std::string& word : words) {
    const auto known = numbers.find(word);
    encoded.push_back(known == numbers.end() ? 0 : known->second);
  }
  return at::tensor(encoded);
}

/// A short text gets fewer streams, so that an epoch still has enough steps to learn in.
std::vector<Batch> batches_of(const at::Tensor& text) {
  const std::int64_t streams =
      std::clamp<std::int64_t>(text.numel() / (kTimeSteps * kFewestBatches), 1, kMostStreams);
  const std::int64_t length = (text.numel() - 1) / streams;
  const auto cut = [&](std::int64_t first) {
    return text.narrow(0, first, length * streams).view({streams, length}).t().split(kTimeSteps);
  };
  const std::vector<at::Tensor> words = cut(0);
  const std::vector<at::Tensor> next_words = cut(1);
  std::vector<Batch> batches;
  batches.reserve(words.size());
  for (std::size_t i = 0; i < words.size(); ++i) {
    batches.push_back({words[i], next_words[i]});
  }
  return batches;
}

}  // namespace

Corpus make_corpus(const std::vector<std::string>& words) {
  if (std::ssize(words) < kFewestWords) {
    throw std::runtime_error("the text is too short: it takes " + std::to_string(kFewestWords) +
                             " words to train and test, and it has " +
                             std::to_string(words.size()));
  }
  const auto held_out = std::span(words).last(words.size() / 10);
  const auto training = std::span(words).first(words.size() - held_out.size());
  const Numbers numbers = number_words(training);
  if (numbers.size() < 2) {
    throw std::runtime_error(
        "hardly a word of the text comes twice, so there is nothing to learn; words must be "
        "separated by spaces");
  }
  const at::Tensor training_text = encode(training, numbers);

  Corpus corpus{.vocabulary = std::ssize(numbers) + 1,
                .training_words = std::ssize(training),
                .held_out_words = std::ssize(held_out),
                .training = batches_of(training_text),
                .held_out = batches_of(encode(held_out, numbers))};
  const at::Tensor counts = training_text.bincount({}, corpus.vocabulary).add(1).to(at::kDouble);
  const at::Tensor surprise = counts.div(counts.sum()).log().neg();
  corpus.unigram_perplexity = perplexity_of(corpus.held_out, [&](const Batch& batch) {
    return surprise.take(batch.next_words).mean().item<double>();
  });
  return corpus;
}

double perplexity_of(const std::vector<Batch>& batches,
                     const std::function<double(const Batch&)>& mean_loss) {
  double loss = 0;
  double words = 0;
  for (const Batch& batch : batches) {
    const auto size = static_cast<double>(batch.next_words.numel());
    loss += size * mean_loss(batch);
    words += size;
  }
  return std::exp(loss / words);
}

}  // namespace rnn
