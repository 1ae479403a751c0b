#include "rl_cartpole/progress.h"

#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

#include <tensorcall/train/files/output_file.h>

#include "common/chart.h"
#include "common/text.h"

namespace cartpole {

using examples::counted;
using examples::fixed;
using examples::grouped;

Progress::Progress(Flags flags) : flags_(std::move(flags)) {
  const std::string observers = flags_.elastic || flags_.lead
                                    ? "a changing group of observers"
                                    : counted(flags_.observers(), "observer");
  console_.print("Training on CartPole-v1 with " + observers + " and seed " +
                 std::to_string(flags_.seed) + ", until the running reward passes " +
                 fixed(Curve::kTarget, 0));
}

void Progress::record(const Episode& episode) {
  curve_.add(episode);
  steps_ += episode.steps;
  batches_ += episode.batches;
  elapsed_ = std::chrono::steady_clock::now() - started_;
  if (curve_.points().size() % flags_.log_interval == 0) {
    console_.print(log_line());
  }
  console_.show_status(status_line());
}

bool Progress::finished() const {
  const auto episodes = std::ssize(curve_.points());
  return (solved() && episodes >= flags_.min_episodes) || episodes >= flags_.max_episodes;
}

void Progress::report() {
  console_.print("\n" + to_text(curve_, console_.width(), console_.shows_unicode()) + "\n");
  console_.print((solved() ? "Solved in " : "Not solved in ") +
                 counted(curve_.points().size(), "episode") + ": the running reward is " +
                 fixed(curve_.running_reward(), 1));
  console_.print(counted(steps_, "step") + " in " + fixed(elapsed_.count(), 1) +
                 " s: " + grouped(steps_per_second()) + " steps a second");
  if (flags_.batch) {
    console_.print("The actions came from " + grouped(batches_) + " batched forward passes");
  }
  for (const std::filesystem::path& path : flags_.curves) {
    tensorcall::write_atomically(path,
                                 path.extension() == ".svg" ? to_svg(curve_) : to_csv(curve_));
  }
}

std::uint64_t Progress::steps_per_second() const {
  return std::llround(static_cast<double>(steps_) / elapsed_.count());
}

std::string Progress::log_line() const {
  std::ostringstream line;
  line << "episode " << std::setw(4) << curve_.points().size()                             //
       << "   reward " << std::setw(5) << fixed(curve_.points().back().episode.reward, 1)  //
       << "   running reward " << std::setw(5) << fixed(curve_.running_reward(), 1);
  return line.str();
}

std::string Progress::status_line() const {
  return examples::progress_bar(curve_.running_reward(), Curve::kTarget) + ", episode " +
         std::to_string(curve_.points().size()) + ", " + grouped(steps_per_second()) +
         " steps a second";
}

}  // namespace cartpole
