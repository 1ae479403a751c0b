#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include <tensorcall/train/optim/training_layout.h>

namespace tensorcall::detail {

/// What a checkpoint holds for the driver itself.
struct LoadedProgress {
  int64_t steps = 0;
  std::optional<double> learning_rate = {};
  std::map<std::string, c10::IValue> values = {};
};

/// The driver's side of loading a checkpoint. No step may run meanwhile.
LoadedProgress load_checkpoint(const TrainingLayout& layout, const std::filesystem::path& path);

}  // namespace tensorcall::detail
