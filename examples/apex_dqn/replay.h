#pragma once

#include <cstdint>
#include <deque>
#include <random>
#include <vector>

#include <tensorcall/agent/runtime/future.h>

#include "apex_dqn/transition.h"

namespace apex {

struct Sample {
  std::vector<Transition> transitions;
  /// For `Replay::update`.
  std::vector<std::int64_t> ids;
  /// What each one's loss counts for. Those that are drawn more often count for less.
  std::vector<float> weights;
};

/// A prioritized replay buffer (Schaul et al., 2016): the larger a transition's error, the more
/// often it is drawn. It lives behind an RRef, which runs one method at a time, so it has no mutex.
///
/// It also keeps actors and learners in step, by making the faster side wait for its answer. So
/// what is learnt does not depend on how the cores are shared.
class Replay {
 public:
  struct Settings {
    /// The latest this many transitions are kept.
    std::int64_t capacity = 1 << 17;
    /// How many must have come before the first is drawn.
    std::int64_t warm_up = 1000;
    /// How many are drawn for each one that comes after those.
    std::int64_t draws_per_transition = 4;
    /// How many transitions the actors may be ahead of that.
    std::int64_t lead = 500;
    /// 0 draws all alike, and 1 in proportion to their errors.
    double priority_exponent = 0.6;
    /// 0 weights all alike, and 1 fully undoes the bias of the drawing.
    double weight_exponent = 0.4;
  };

  Replay(const Settings& settings, std::uint32_t seed);

  /// Answers when more are wanted, or with false when none ever will be.
  tensorcall::Future<bool> add(std::vector<Transition> transitions, std::vector<float> errors);
  tensorcall::Future<Sample> sample(std::int64_t count);
  /// Gives new errors. Those of transitions that have since been dropped are ignored.
  void update(std::vector<std::int64_t> ids, std::vector<float> errors);
  /// Tells the actors to stop.
  void close();

  [[nodiscard]] std::int64_t added() const { return added_; }

 private:
  struct Request {
    std::int64_t count = 0;
    tensorcall::Promise<Sample> answer;
  };

  /// How many more transitions have come than the draws so far call for.
  [[nodiscard]] std::int64_t surplus() const;
  void answer_those_waiting();
  Sample draw(std::int64_t count);
  void set_error(std::int64_t id, float error);

  Settings settings_;
  std::mt19937 random_;
  /// A ring: a transition's id is its number, and its slot is that modulo the capacity.
  std::vector<Transition> slots_;
  /// A sum tree. Node `i` is the sum of `2i` and `2i + 1`, and the second half are the slots'.
  std::vector<double> priorities_;
  std::int64_t added_ = 0;
  std::int64_t drawn_ = 0;
  bool closed_ = false;
  std::deque<Request> learners_;
  std::deque<tensorcall::Promise<bool>> actors_;
};

}  // namespace apex
