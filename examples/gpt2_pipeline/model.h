// GPT-2, cut into stages that live on different workers. Its weights have the names and the shapes
// that they have in `transformers`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/torch.h>

#include <tensorcall/tensorcall.h>

#include "common/devices.h"
#include "gpt2_pipeline/config.h"

namespace gpt2 {

namespace nn = torch::nn;
namespace rpc = tensorcall;

/// In generation, how many tokens the stages have cached. They keep no cache if it has no value.
using CachedTokens = std::optional<std::int64_t>;

/// Weights that are yet to be loaded, in a module of their own.
inline at::Tensor add_weight(nn::Module& parent, const std::string& name, at::IntArrayRef shape) {
  return parent.register_module(name, std::make_shared<nn::Module>())
      ->register_parameter("weight", torch::empty(shape));
}

inline nn::LayerNorm layer_norm(const Config& config) {
  return nn::LayerNorm(nn::LayerNormOptions({config.width}).eps(config.epsilon));
}

/// A linear layer whose weight is stored transposed.
class Projection : public nn::Module {
 public:
  Projection(std::int64_t inputs, std::int64_t outputs)
      : weight_(register_parameter("weight", torch::empty({inputs, outputs}))),
        bias_(register_parameter("bias", torch::empty({outputs}))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return torch::addmm(bias_, x.flatten(0, 1), weight_).view({x.size(0), x.size(1), -1});
  }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
};

class Block : public nn::Module {
 public:
  Block(const Config& config, std::int64_t layer) : config_(config) {
    const auto add = [](nn::Module& parent, const char* name, std::int64_t in, std::int64_t out) {
      return parent.register_module(name, std::make_shared<Projection>(in, out));
    };
    const std::int64_t width = config.width;
    attention_norm_ = register_module("ln_1", layer_norm(config));
    const auto attention = register_module("attn", std::make_shared<nn::Module>());
    to_heads_ = add(*attention, "c_attn", width, 3 * width);
    from_heads_ = add(*attention, "c_proj", width, width);
    mlp_norm_ = register_module("ln_2", layer_norm(config));
    const auto mlp = register_module("mlp", std::make_shared<nn::Module>());
    widen_ = add(*mlp, "c_fc", width, config.inner_width);
    narrow_ = add(*mlp, "c_proj", config.inner_width, width);

    const std::int64_t head_width = width / config.heads;
    scale_ = (config.scales_attention ? 1 / std::sqrt(head_width) : 1) /
             static_cast<double>(config.scales_attention_by_layer ? layer + 1 : 1);
  }

  at::Tensor forward(at::Tensor x, CachedTokens cached) {
    x = x + drop(from_heads_->forward(attend(attention_norm_(x), cached)));
    const at::Tensor inner = torch::gelu(widen_->forward(mlp_norm_(x)), config_.gelu_approximation);
    return x + drop(narrow_->forward(inner));
  }

 private:
  at::Tensor attend(const at::Tensor& x, CachedTokens cached) {
    std::vector<at::Tensor> parts = to_heads_->forward(x).split(config_.width, 2);
    for (at::Tensor& part : parts) {
      part = part.unflatten(2, {config_.heads, -1}).transpose(1, 2);
    }
    at::Tensor keys = parts[1];
    at::Tensor values = parts[2];
    const bool continues = cached.value_or(0) > 0;
    if (continues) {
      TORCH_CHECK(x.size(1) == 1 && cached == cached_keys_.size(2), "the cache is out of step");
      keys = torch::cat({cached_keys_, keys}, 2);
      values = torch::cat({cached_values_, values}, 2);
    }
    if (cached) {
      cached_keys_ = keys;
      cached_values_ = values;
    }
    const double dropout = is_training() ? config_.attention_dropout : 0;
    return torch::scaled_dot_product_attention(parts[0], keys, values, {}, dropout,
                                               /*is_causal=*/!continues, scale_)
        .transpose(1, 2)
        .flatten(2);
  }

  at::Tensor drop(const at::Tensor& x) const {
    return torch::dropout(x, config_.residual_dropout, is_training());
  }

  Config config_;
  double scale_;
  nn::LayerNorm attention_norm_ = nullptr;
  nn::LayerNorm mlp_norm_ = nullptr;
  std::shared_ptr<Projection> to_heads_, from_heads_, widen_, narrow_;
  at::Tensor cached_keys_, cached_values_;
};

/// The blocks from `first` up to `end`. The first stage also has the embeddings, and the last one
/// the output layer.
struct Share {
  std::int64_t first;
  std::int64_t end;
  bool is_first;
  bool is_last;
};

class Stage : public nn::Module {
 public:
  Stage(const Config& config, const Share& share) : dropout_(config.embedding_dropout) {
    const auto body = register_module("transformer", std::make_shared<nn::Module>());
    if (share.is_first) {
      tokens_ = add_weight(*body, "wte", {config.vocabulary, config.width});
      positions_ = add_weight(*body, "wpe", {config.positions, config.width});
    }
    const auto blocks = body->register_module("h", std::make_shared<nn::Module>());
    for (std::int64_t layer = share.first; layer < share.end; ++layer) {
      blocks_.push_back(
          blocks->register_module(std::to_string(layer), std::make_shared<Block>(config, layer)));
    }
    if (share.is_last) {
      final_norm_ = body->register_module("ln_f", layer_norm(config));
      output_ = add_weight(*this, "lm_head", {config.vocabulary, config.width});
    }
  }

  /// The first stage takes tokens, and the last returns logits: with a cache, only the last
  /// token's.
  at::Tensor forward(at::Tensor x, CachedTokens cached) {
    if (tokens_.defined()) {
      x = torch::embedding(tokens_, x) + positions_.narrow(0, cached.value_or(0), x.size(1));
      x = torch::dropout(x, dropout_, is_training());
    }
    for (const auto& block : blocks_) {
      x = block->forward(x, cached);
    }
    if (output_.defined()) {
      x = torch::linear(final_norm_(cached ? x.select(1, -1) : x), output_);
    }
    return x;
  }

 private:
  double dropout_;
  at::Tensor tokens_, positions_, output_;
  std::vector<std::shared_ptr<Block>> blocks_;
  nn::LayerNorm final_norm_ = nullptr;
};

/// Runs on the last stage, so the logits never leave it.
inline at::Tensor next_token_loss(const at::Tensor& logits, const at::Tensor& next_tokens) {
  return torch::cross_entropy_loss(logits.flatten(0, 1), next_tokens.flatten());
}

/// Gives the stages equal work. The output layer may cost as much as several blocks, so the last
/// stage gets fewer of those, or none.
inline Share share_of(const Config& config, int stage, int stages) {
  const auto block_cost = static_cast<double>(4 * config.width + 2 * config.inner_width);
  const double output_in_blocks = static_cast<double>(config.vocabulary) / block_cost;
  const auto layers = static_cast<double>(config.layers);
  const double each =
      std::min((layers + output_in_blocks) / stages, layers / std::max(stages - 1, 1));
  const bool is_last = stage + 1 == stages;
  return {std::llround(each * stage), is_last ? config.layers : std::llround(each * (stage + 1)),
          stage == 0, is_last};
}

/// Puts a stage on each rank. Its weights are yet to be loaded.
inline rpc::Pipeline make_pipeline(const Config& config, int stages, int micro_batches,
                                   bool recompute, const examples::Devices& devices) {
  std::vector<rpc::Pipeline::Stage> modules;
  modules.reserve(stages);
  for (int rank = 0; rank < stages; ++rank) {
    modules.emplace_back(
        rpc::RemoteModule<Stage>({rank, devices.of(rank)}, config, share_of(config, rank, stages)));
  }
  rpc::PipelineOptions options{.recompute = recompute};
  if (config.is_tied) {
    options.tied = {{"transformer.wte.weight", "lm_head.weight"}};
  }
  return {modules, micro_batches, options};
}

}  // namespace gpt2
