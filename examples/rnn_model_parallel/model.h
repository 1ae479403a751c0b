// A word-level language model in three parts. The two that grow with the vocabulary live on
// parameter servers, and the LSTM between them on the trainer.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include <torch/torch.h>

#include <tensorcall/tensorcall.h>

namespace rnn {

namespace rpc = tensorcall;

inline constexpr std::int64_t kEmbeddingWidth = 64;
inline constexpr std::int64_t kHiddenWidth = 96;

/// Scores every word of the vocabulary. It also takes the loss, so that one number travels back
/// where all those scores would.
class Decoder : public torch::nn::Module {
 public:
  explicit Decoder(std::int64_t vocabulary)
      : scores_(register_module("scores", torch::nn::Linear(kHiddenWidth, vocabulary))) {}

  at::Tensor forward(const at::Tensor& hidden, const at::Tensor& next_words) {
    return torch::cross_entropy_loss(scores_(hidden.flatten(0, 1)), next_words.flatten());
  }

 private:
  torch::nn::Linear scores_;
};

/// What a parameter server must be ready to host.
inline void add_modules(rpc::Registry& registry) {
  registry.add_module<torch::nn::Embedding, std::int64_t, std::int64_t>();
  registry.add_module<Decoder, std::int64_t>();
}

class LanguageModel {
 public:
  /// The LSTM goes on `device`. For a GPU, this worker needs a device map to both hosts.
  LanguageModel(std::int64_t vocabulary, const rpc::Placement& embedding_host,
                const rpc::Placement& decoder_host, c10::Device device = c10::kCPU)
      : device_(device),
        embedding_(embedding_host, vocabulary, kEmbeddingWidth),
        decoder_(decoder_host, vocabulary) {
    lstm_->to(device);
  }

  /// The mean loss of predicting `next_words`. Both have the shape [time, streams], and go on from
  /// where the last call ended.
  at::Tensor loss(const at::Tensor& words, const at::Tensor& next_words) {
    const at::Tensor vectors = embedding_(words.to(device_));        // A remote call.
    const auto [hidden, memory] = lstm_->forward(vectors, memory_);  // Local.
    memory_ = {std::get<0>(memory).detach(), std::get<1>(memory).detach()};
    return decoder_(hidden, next_words.to(device_));  // Remote again.
  }

  /// Starts on a new text.
  void forget() { memory_.reset(); }

  /// A distributed optimizer takes references, to local and remote tensors alike.
  std::vector<rpc::RRef<at::Tensor>> parameters() const {
    std::vector<rpc::RRef<at::Tensor>> all = embedding_.parameters();
    for (const at::Tensor& weight : lstm_->parameters()) {
      all.push_back(rpc::make_rref(weight));
    }
    for (const rpc::RRef<at::Tensor>& weight : decoder_.parameters()) {
      all.push_back(weight);
    }
    return all;
  }

 private:
  c10::Device device_;
  rpc::RemoteModule<torch::nn::Embedding> embedding_;
  torch::nn::LSTM lstm_{kEmbeddingWidth, kHiddenWidth};
  rpc::RemoteModule<Decoder> decoder_;
  std::optional<std::tuple<at::Tensor, at::Tensor>> memory_;
};

}  // namespace rnn
