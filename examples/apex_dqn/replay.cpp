#include "apex_dqn/replay.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace apex {
namespace {

/// Keeps a transition with no error from never being drawn again.
constexpr double kLeastError = 1e-3;

void check_errors(const std::vector<float>& errors, std::size_t count) {
  if (errors.size() != count ||
      !std::ranges::all_of(errors, [](float error) { return std::isfinite(error); })) {
    throw std::invalid_argument("each transition needs one error, which must be finite");
  }
}

}  // namespace

Replay::Replay(const Settings& settings, std::uint32_t seed)
    : settings_(settings),
      random_(seed),
      slots_(settings.capacity),
      priorities_(2 * settings.capacity) {}

tensorcall::Future<bool> Replay::add(std::vector<Transition> transitions,
                                     std::vector<float> errors) {
  check_errors(errors, transitions.size());
  for (std::size_t i = 0; i < transitions.size(); ++i) {
    slots_[added_ % settings_.capacity] = transitions[i];
    set_error(added_++, errors[i]);
  }
  tensorcall::Future<bool> wants_more = actors_.emplace_back().get_future();
  answer_those_waiting();
  return wants_more;
}

tensorcall::Future<Sample> Replay::sample(std::int64_t count) {
  learners_.push_back({count, {}});
  tensorcall::Future<Sample> sample = learners_.back().answer.get_future();
  answer_those_waiting();
  return sample;
}

void Replay::update(std::vector<std::int64_t> ids, std::vector<float> errors) {
  check_errors(errors, ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] >= std::max<std::int64_t>(0, added_ - settings_.capacity) && ids[i] < added_) {
      set_error(ids[i], errors[i]);
    }
  }
}

void Replay::close() {
  closed_ = true;
  answer_those_waiting();
}

std::int64_t Replay::surplus() const {
  return added_ - settings_.warm_up - drawn_ / settings_.draws_per_transition;
}

void Replay::answer_those_waiting() {
  for (; !learners_.empty() && added_ > 0 && (closed_ || surplus() >= 0); learners_.pop_front()) {
    learners_.front().answer.set_value(draw(learners_.front().count));
  }
  for (; !actors_.empty() && (closed_ || surplus() < settings_.lead); actors_.pop_front()) {
    actors_.front().set_value(!closed_);
  }
}

Sample Replay::draw(std::int64_t count) {
  Sample sample;
  for (std::int64_t i = 0; i < count; ++i) {
    // One from each of `count` equal stretches of the total.
    const double place = static_cast<double>(i) + std::uniform_real_distribution()(random_);
    double rest = priorities_[1] * place / static_cast<double>(count);
    std::int64_t node = 1;
    while (node < settings_.capacity) {
      node *= 2;
      // Rounding must not lead into slots that are still empty.
      if (rest >= priorities_[node] && priorities_[node + 1] > 0) {
        rest -= priorities_[node++];
      }
    }
    const std::int64_t slot = node - settings_.capacity;
    sample.transitions.push_back(slots_[slot]);
    sample.ids.push_back(added_ - 1 - (added_ - 1 - slot) % settings_.capacity);
    sample.weights.push_back(
        static_cast<float>(std::pow(priorities_[node], -settings_.weight_exponent)));
  }
  const auto largest = std::ranges::max_element(sample.weights);
  for (const float scale = count > 0 ? 1 / *largest : 1; float& weight : sample.weights) {
    weight *= scale;
  }
  drawn_ += count;
  return sample;
}

void Replay::set_error(std::int64_t id, float error) {
  std::int64_t node = settings_.capacity + id % settings_.capacity;
  priorities_[node] = std::pow(std::abs(error) + kLeastError, settings_.priority_exponent);
  for (node /= 2; node >= 1; node /= 2) {
    priorities_[node] = priorities_[2 * node] + priorities_[2 * node + 1];
  }
}

}  // namespace apex
