#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "common/console.h"
#include "impala/flags.h"
#include "impala/messages.h"

namespace impala {

/// Keeps the score of a run, and shows it. Any thread may call `note`, which takes `printing_`.
/// The rest is for the thread that trains.
class Progress {
 public:
  /// The score is the mean of this many of the latest episodes.
  static constexpr std::size_t kEpisodesInMean = 20;

  Progress(Flags flags, std::string title);

  /// Prints a line among the log's.
  void note(const std::string& text);

  /// Counts one update.
  void record(const std::vector<Rollout>& rollouts);

  /// Whether the mean score has reached the target, so that the latest weights deserve a test.
  [[nodiscard]] bool wants_test() const;
  void record_test(double score);

  [[nodiscard]] std::int64_t updates() const { return std::ssize(curve_); }
  [[nodiscard]] bool solved() const { return test_score_ >= flags_.target; }
  /// Whether the run is solved or out of updates.
  [[nodiscard]] bool finished() const { return solved() || updates() >= flags_.max_updates; }

  /// Its part of a checkpoint.
  [[nodiscard]] Weights state() const;
  void restore(const Weights& saved);

  /// Prints the curve and the totals, and writes the curve's files.
  void report();

 private:
  [[nodiscard]] double mean_score() const { return curve_.empty() ? 0 : curve_.back(); }
  [[nodiscard]] std::string speed() const;

  Flags flags_;
  std::string title_;
  std::mutex printing_;
  examples::Console console_;
  std::vector<double> recent_scores_;
  std::vector<double> curve_;  ///< The mean score after each update.
  double test_score_ = 0;      ///< Of the latest weights, or 0 if they have had no test.
  std::int64_t resumed_at_ = 0;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

}  // namespace impala
