#pragma once

#include <string>
#include <vector>

#include "rl_cartpole/episode.h"

namespace cartpole {

/// The rewards of a run, episode by episode.
class Curve {
 public:
  /// CartPole-v1 counts as solved once the running reward is above this.
  static constexpr double kTarget = 475;

  struct Point {
    Episode episode;
    double running_reward = 0;
  };

  void add(const Episode& episode) {
    points_.push_back({episode, 0.95 * running_reward() + 0.05 * episode.reward});
  }

  [[nodiscard]] double running_reward() const {
    return points_.empty() ? 0 : points_.back().running_reward;
  }
  [[nodiscard]] bool solved() const { return running_reward() > kTarget; }
  [[nodiscard]] const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
};

std::string to_csv(const Curve& curve);

/// A chart of each episode's reward, the running reward and the target.
std::string to_svg(const Curve& curve);

/// A chart of the running reward, in lines of at most `width` characters where that is possible.
std::string to_text(const Curve& curve, int width, bool unicode);

}  // namespace cartpole
