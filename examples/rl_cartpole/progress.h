#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "common/console.h"
#include "rl_cartpole/curve.h"
#include "rl_cartpole/episode.h"
#include "rl_cartpole/flags.h"

namespace cartpole {

/// Keeps the score of a run, and shows it.
class Progress {
 public:
  /// Starts the clock.
  explicit Progress(Flags flags);

  void record(const Episode& episode);

  /// Prints a line among the log's.
  void note(const std::string& text) { console_.print(text); }

  [[nodiscard]] bool solved() const { return curve_.solved(); }

  /// Whether the run is solved or out of episodes.
  [[nodiscard]] bool finished() const;

  /// Prints the curve and the totals, and writes the curve's files.
  void report();

 private:
  [[nodiscard]] std::uint64_t steps_per_second() const;
  [[nodiscard]] std::string log_line() const;
  [[nodiscard]] std::string status_line() const;

  Flags flags_;
  examples::Console console_;
  Curve curve_;
  std::uint64_t steps_ = 0;
  std::uint64_t batches_ = 0;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::chrono::duration<double> elapsed_{0};
};

}  // namespace cartpole
