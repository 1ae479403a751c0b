// A MuJoCo robot under the rules of Gymnasium's Hopper-v5.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <span>

#include "impala/messages.h"

// These are MuJoCo's names.
struct mjModel_;  // NOLINT(readability-identifier-naming)
struct mjData_;   // NOLINT(readability-identifier-naming)

namespace impala {

/// A robot that moves in a plane. Its first three joints are its distance, height and lean.
class Model {
 public:
  /// Reads an MJCF file, or with none takes unicycle.xml. An error names the file and the cause.
  explicit Model(const std::optional<std::filesystem::path>& file);

  [[nodiscard]] Task task() const;

 private:
  friend class Simulator;
  std::shared_ptr<const mjModel_> physics_;
};

/// One copy of the robot. A step earns its forward speed, and 1 more if it is still upright.
class Simulator {
 public:
  static constexpr int kMaxSteps = 1000;

  struct Outcome {
    double reward = 0;
    bool fell = false;
    bool ended = false;  ///< It fell, or the episode has had kMaxSteps.
  };

  /// The robot starts exactly in the model's pose.
  explicit Simulator(const Model& model);

  /// Starts an episode, close to the model's pose.
  void reset(std::mt19937& random);

  /// Each of the task's actions is clipped to [-1, 1].
  Outcome step(std::span<const float> actions);

  /// Writes the task's observations: every position but the distance, then every velocity.
  void observe(std::span<float> observations) const;

  /// The total reward of this episode so far.
  [[nodiscard]] double score() const { return score_; }

 private:
  std::shared_ptr<const mjModel_> physics_;
  std::unique_ptr<mjData_, void (*)(mjData_*)> state_;
  int steps_ = 0;
  double score_ = 0;
};

}  // namespace impala
