#include "impala/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <mujoco/mujoco.h>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/text.h"

namespace impala {
namespace {

constexpr const char* kUnicycle =
#include "unicycle.inc"
    ;

// Places in the model's positions.
constexpr int kDistance = 0;
constexpr int kHeight = 1;
constexpr int kLean = 2;

constexpr int kPhysicsStepsPerAction = 4;
constexpr double kResetNoise = 0.005;
constexpr double kEffortCost = 0.001;
constexpr double kMinHeight = 0.7;
constexpr double kMaxLean = 0.2;
constexpr double kMaxMagnitude = 100;
constexpr double kMaxObservedVelocity = 10;

// Left alone, MuJoCo exits on an error, and writes a log file into the working folder.
void take_over_messages() {
  mju_user_error = [](const char* text) { throw std::runtime_error(text); };
  mju_user_warning = [](const char* text) {
    static std::once_flag first;
    std::call_once(first, [&] { std::cerr << "MuJoCo warns: " + std::string(text) + "\n"; });
  };
}

mjModel* compile(const std::optional<std::filesystem::path>& file) {
  std::array<char, 1024> error{};
  const int size = static_cast<int>(error.size());
  mjModel* physics = nullptr;
  if (file) {
    // Reading the file first also gives a missing one the system's own words.
    if (examples::file_contents(*file).empty()) {
      throw std::runtime_error("it is empty");
    }
    physics = mj_loadXML(file->c_str(), nullptr, error.data(), size);
  } else if (mjSpec* spec = mj_parseXMLString(kUnicycle, nullptr, error.data(), size)) {
    physics = mj_compile(spec, nullptr);
    mj_deleteSpec(spec);
  }
  if (physics == nullptr) {
    std::string cause = examples::trimmed(error.data());
    std::ranges::replace(cause, '\n', ' ');
    throw std::runtime_error("MuJoCo refuses it: " + cause);
  }
  return physics;
}

bool stands(const mjtNum* positions) {
  return positions[kHeight] > kMinHeight && std::abs(positions[kLean]) < kMaxLean;
}

void check_fits_the_rules(const mjModel& physics) {
  const int* joints = physics.jnt_type;
  if (physics.njnt <= kLean || joints[kDistance] != mjJNT_SLIDE || joints[kHeight] != mjJNT_SLIDE ||
      joints[kLean] != mjJNT_HINGE) {
    throw std::runtime_error(
        "its first three joints must be a slide forwards, a slide upwards and a hinge to lean on");
  }
  if (physics.nq != physics.nv) {
    throw std::runtime_error("it must have no ball joint or free joint");
  }
  if (physics.nu == 0) {
    throw std::runtime_error("it has no actuator");
  }
  if (!stands(physics.qpos0)) {
    throw std::runtime_error(
        "it counts as fallen from the start: the second joint must begin above " +
        examples::fixed(kMinHeight, 1) + ", and the third within " + examples::fixed(kMaxLean, 1) +
        " of 0");
  }
}

}  // namespace

Model::Model(const std::optional<std::filesystem::path>& file) {
  take_over_messages();
  try {
    physics_ = std::shared_ptr<mjModel>(compile(file), mj_deleteModel);
    check_fits_the_rules(*physics_);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot use the model \"" + file.value_or("unicycle.xml").string() +
                             "\": " + error.what());
  }
}

Task Model::task() const {
  // The model's own name is the first of all its names.
  return {physics_->names, physics_->nq - 1 + physics_->nv, physics_->nu};
}

Simulator::Simulator(const Model& model)
    : physics_(model.physics_), state_(mj_makeData(physics_.get()), mj_deleteData) {}

void Simulator::reset(std::mt19937& random) {
  mj_resetData(physics_.get(), state_.get());
  std::uniform_real_distribution noise(-kResetNoise, kResetNoise);
  for (int joint = 0; joint < physics_->nq; ++joint) {
    state_->qpos[joint] += noise(random);
    state_->qvel[joint] += noise(random);
  }
  steps_ = 0;
  score_ = 0;
}

Simulator::Outcome Simulator::step(std::span<const float> actions) {
  double effort = 0;
  for (std::size_t motor = 0; motor < actions.size(); ++motor) {
    state_->ctrl[motor] = std::clamp(actions[motor], -1.0F, 1.0F);
    effort += state_->ctrl[motor] * state_->ctrl[motor];
  }
  const double start = state_->qpos[kDistance];
  for (int step = 0; step < kPhysicsStepsPerAction; ++step) {
    mj_step(physics_.get(), state_.get());
  }
  // When its numbers blow up, MuJoCo puts the robot back at the start, which is no real move.
  if (std::ranges::any_of(std::array{mjWARN_BADQPOS, mjWARN_BADQVEL, mjWARN_BADQACC},
                          [&](int kind) { return state_->warning[kind].number > 0; })) {
    return {.reward = 0, .fell = true, .ended = true};
  }

  const auto is_moderate = [](double value) { return std::abs(value) < kMaxMagnitude; };
  const bool upright =
      stands(state_->qpos) &&
      std::all_of(state_->qpos + kLean, state_->qpos + physics_->nq, is_moderate) &&
      std::all_of(state_->qvel, state_->qvel + physics_->nv, is_moderate);
  const double speed =
      (state_->qpos[kDistance] - start) / (kPhysicsStepsPerAction * physics_->opt.timestep);
  const double reward = speed + (upright ? 1 : 0) - kEffortCost * effort;
  score_ += reward;
  ++steps_;
  return {.reward = reward, .fell = !upright, .ended = !upright || steps_ >= kMaxSteps};
}

void Simulator::observe(std::span<float> observations) const {
  auto next = observations.begin();
  for (int joint = kHeight; joint < physics_->nq; ++joint) {
    *next++ = static_cast<float>(state_->qpos[joint]);
  }
  for (int joint = 0; joint < physics_->nv; ++joint) {
    *next++ = static_cast<float>(
        std::clamp(state_->qvel[joint], -kMaxObservedVelocity, kMaxObservedVelocity));
  }
}

}  // namespace impala
