#include "impala/progress.h"

#include <cmath>
#include <numeric>
#include <utility>

#include <ATen/ATen.h>

#include <tensorcall/train/files/output_file.h>

#include "common/chart.h"
#include "common/text.h"
#include "impala/player.h"
#include "impala/ppo.h"
#include "impala/tensor_file.h"

namespace impala {
namespace {

using examples::counted;
using examples::fixed;
using examples::grouped;

constexpr std::int64_t kStepsPerUpdate =
    kRolloutsPerUpdate * Player::kSimulators * Player::kStepsPerRollout;

std::vector<double> numbers_in(const at::Tensor& tensor) {
  const at::Tensor numbers = tensor.to(at::kDouble).contiguous();
  return {numbers.data_ptr<double>(), numbers.data_ptr<double>() + numbers.numel()};
}

std::string to_csv(const std::vector<double>& curve) {
  std::string table = "update,steps,mean_score\n";
  for (std::size_t update = 1; update <= curve.size(); ++update) {
    table += std::to_string(update) + "," + std::to_string(update * kStepsPerUpdate) + "," +
             fixed(curve[update - 1], 3) + "\n";
  }
  return table;
}

}  // namespace

Progress::Progress(Flags flags, std::string title)
    : flags_(std::move(flags)), title_(std::move(title)) {}

void Progress::note(const std::string& text) {
  const std::lock_guard lock(printing_);
  console_.print(text);
}

void Progress::record(const std::vector<Rollout>& rollouts) {
  test_score_ = 0;
  for (const Rollout& rollout : rollouts) {
    recent_scores_.insert(recent_scores_.end(), rollout.scores.begin(), rollout.scores.end());
  }
  if (recent_scores_.size() > kEpisodesInMean) {
    recent_scores_.erase(recent_scores_.begin(), recent_scores_.end() - kEpisodesInMean);
  }
  const double total = std::reduce(recent_scores_.begin(), recent_scores_.end());
  curve_.push_back(recent_scores_.empty() ? 0 : total / static_cast<double>(recent_scores_.size()));

  const std::lock_guard lock(printing_);
  if (updates() % flags_.log_interval == 0) {
    console_.print(c10::str("update ", updates(), ": mean score ", fixed(mean_score(), 1)));
  }
  console_.show_status(c10::str(examples::progress_bar(mean_score(), flags_.target), ", update ",
                                updates(), ", ", speed()));
}

bool Progress::wants_test() const {
  return recent_scores_.size() == kEpisodesInMean && mean_score() >= flags_.target;
}

void Progress::record_test(double score) {
  test_score_ = score;
  note(c10::str("A test after update ", updates(), " scores ", fixed(score, 1)));
}

Weights Progress::state() const {
  return {{"progress.test_score", at::scalar_tensor(test_score_, at::kDouble)},
          {"progress.curve", at::tensor(curve_)},
          {"progress.recent_scores", at::tensor(recent_scores_)}};
}

void Progress::restore(const Weights& saved) {
  curve_ = numbers_in(tensor_named(saved, "progress.curve"));
  recent_scores_ = numbers_in(tensor_named(saved, "progress.recent_scores"));
  test_score_ = tensor_named(saved, "progress.test_score").item<double>();
  resumed_at_ = updates();
}

void Progress::report() {
  const examples::Chart chart{.title = title_,
                              .step_name = "update",
                              .trend = {"mean score", curve_},
                              .target = static_cast<double>(flags_.target)};
  note("\n" + to_text(chart, console_.width(), console_.shows_unicode()) + "\n");
  note((solved() ? "Solved in " : "Not solved in ") + counted(updates(), "update") +
       ": the mean score is " + fixed(mean_score(), 1) +
       (solved() ? ", and the test's is " + fixed(test_score_, 1) : ""));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
  note(counted((updates() - resumed_at_) * kStepsPerUpdate, "step") + " in " +
       fixed(elapsed.count(), 1) + " s: " + speed());
  for (const std::filesystem::path& path : flags_.curves) {
    tensorcall::write_atomically(path, path.extension() == ".svg" ? to_svg(chart) : to_csv(curve_));
  }
}

std::string Progress::speed() const {
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
  const auto steps = static_cast<double>((updates() - resumed_at_) * kStepsPerUpdate);
  return grouped(std::llround(steps / elapsed.count())) + " steps a second";
}

}  // namespace impala
