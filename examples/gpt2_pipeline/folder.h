// The weights in Hugging Face's model folders.
#pragma once

#include <filesystem>

#include <tensorcall/train/pipeline.h>

#include "gpt2_pipeline/config.h"

namespace gpt2 {

/// Each stage reads its own weights, so the folder must be on every host.
void load_model(const tensorcall::Pipeline& model, const std::filesystem::path& folder);

/// A number that tells the folder's weights from most others.
double fingerprint_of_weights(const std::filesystem::path& folder);

/// Makes the folder, and throws if it cannot be written or is the model's own.
void prepare_output(const std::filesystem::path& output, const std::filesystem::path& original);

/// Writes the weights, with the settings and the tokenizer of the `original` folder.
void export_model(const tensorcall::Pipeline& model, const Config& config,
                  const std::filesystem::path& original, const std::filesystem::path& output);

}  // namespace gpt2
