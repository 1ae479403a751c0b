#include "gpt2_pipeline/config.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "common/text.h"

namespace gpt2 {
namespace {

/// Settings that are missing or null have the value that `transformers` gives them.
class Settings {
 public:
  explicit Settings(const std::string& text) : json_(nlohmann::json::parse(text)) {
    if (!json_.is_object()) {
      throw std::runtime_error("it is not a JSON object");
    }
  }

  template <class T>
  T get(const std::string& name, T otherwise) const {
    try {
      return json_.contains(name) && !json_[name].is_null() ? json_[name].get<T>() : otherwise;
    } catch (const nlohmann::json::type_error&) {
      throw refusal(name, "has the wrong type");
    }
  }

  std::int64_t size(const std::string& name, std::int64_t otherwise) const {
    const auto value = get<double>(name, static_cast<double>(otherwise));
    if (!(value >= 1 && value <= 1 << 24) || value != std::floor(value)) {
      throw refusal(name, "must be a whole number from 1 to 16,777,216");
    }
    return static_cast<std::int64_t>(value);
  }

  double fraction(const std::string& name, double otherwise) const {
    const auto value = get<double>(name, otherwise);
    if (!(value >= 0 && value < 1)) {
      throw refusal(name, "must be at least 0, and less than 1");
    }
    return value;
  }

  std::runtime_error refusal(const std::string& name, const std::string& fault) const {
    const std::string value = json_.value(name, nlohmann::json()).dump().substr(0, 80);
    return std::runtime_error('"' + name + "\" is " + value + ", and " + fault);
  }

 private:
  nlohmann::json json_;
};

Config parse_config(const Settings& settings) {
  if (settings.get<std::string>("model_type", "gpt2") != "gpt2") {
    throw settings.refusal("model_type", "must be \"gpt2\"");
  }
  if (settings.get("add_cross_attention", false)) {
    throw settings.refusal("add_cross_attention", "must be false");
  }
  const auto activation = settings.get<std::string>("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu") {
    throw settings.refusal("activation_function", "must be gelu_new, gelu_pytorch_tanh or gelu");
  }
  const std::int64_t width = settings.size("n_embd", 768);
  const std::int64_t heads = settings.size("n_head", 12);
  if (width % heads != 0) {
    throw settings.refusal("n_head", "must divide n_embd");
  }
  const auto end_of_text = settings.get<std::int64_t>("eos_token_id", -1);
  return {.vocabulary = settings.size("vocab_size", 50257),
          .positions = settings.size("n_positions", 1024),
          .width = width,
          .inner_width = settings.size("n_inner", 4 * width),
          .layers = settings.size("n_layer", 12),
          .heads = heads,
          .epsilon = settings.fraction("layer_norm_epsilon", 1e-5),
          .embedding_dropout = settings.fraction("embd_pdrop", 0.1),
          .attention_dropout = settings.fraction("attn_pdrop", 0.1),
          .residual_dropout = settings.fraction("resid_pdrop", 0.1),
          .gelu_approximation = activation == "gelu" ? "none" : "tanh",
          .scales_attention = settings.get("scale_attn_weights", true),
          .scales_attention_by_layer = settings.get("scale_attn_by_inverse_layer_idx", false),
          .is_tied = settings.get("tie_word_embeddings", true),
          .end_of_text = end_of_text < 0 ? std::nullopt : std::optional(end_of_text)};
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  try {
    return parse_config(Settings(examples::file_contents(path)));
  } catch (const std::exception& error) {
    throw std::runtime_error("cannot use \"" + path.string() + "\": " + error.what());
  }
}

}  // namespace gpt2
