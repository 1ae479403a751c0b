#include "gpt2_pipeline/folder.h"

#include <stdexcept>
#include <string>

#include <tensorcall/train/files/output_file.h>

#include "common/text.h"

namespace gpt2 {
namespace {

/// OpenAI's own folders leave this out of their names.
constexpr std::string_view kBody = "transformer.";

std::string body_prefix_in(const tensorcall::SafetensorsReader& file) {
  return std::string(file.find("transformer.wte.weight") != nullptr ? kBody : "");
}

}  // namespace

void load_model(const tensorcall::Pipeline& model, const std::filesystem::path& folder) {
  const auto rename =
      [prefix = body_prefix_in(tensorcall::SafetensorsReader(folder))](const std::string& name) {
        return name.starts_with(kBody) ? prefix + name.substr(kBody.size()) : name;
      };
  const tensorcall::LoadReport report =
      model.load_safetensors(folder, {.rename = rename, .allow_extra = true});
  for (const std::string& name : report.extra) {
    // Older folders hold each block's causal mask, which is no weight.
    if (!name.ends_with(".attn.bias") && !name.ends_with(".attn.masked_bias")) {
      throw std::runtime_error('"' + folder.string() + "\" has the weight \"" + name +
                               "\", for which its config.json has no place");
    }
  }
}

double fingerprint_of_weights(const std::filesystem::path& folder) {
  const tensorcall::SafetensorsReader file(folder);
  // Whole numbers add up to the same in any order, and so on any number of threads.
  const at::Tensor weight = file.read(body_prefix_in(file) + "wpe.weight").to(at::kDouble);
  return weight.mul(1 << 20).round().sum().item<double>();
}

void prepare_output(const std::filesystem::path& output, const std::filesystem::path& original) {
  std::filesystem::create_directories(output);
  if (std::filesystem::equivalent(output, original)) {
    throw std::runtime_error("--output is the model's own folder, whose weights it would replace");
  }
  tensorcall::check_writable(output / "model.safetensors");
}

void export_model(const tensorcall::Pipeline& model, const Config& config,
                  const std::filesystem::path& original, const std::filesystem::path& output) {
  tensorcall::StateDict weights = model.state_dict();
  if (config.is_tied) {
    weights.erase("lm_head.weight");
  }
  tensorcall::write_sharded_safetensors(output, weights);
  for (const char* name :
       {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
        "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"}) {
    if (std::filesystem::exists(original / name)) {
      tensorcall::write_atomically(output / name,
                                   examples::plain_text(examples::file_contents(original / name)));
    } else {
      std::filesystem::remove(output / name);  // It would be another model's.
    }
  }
}

}  // namespace gpt2
