#include <iostream>
#include <utility>

#include <tensorcall/launch/supervisor.h>

namespace tensorcall::detail {
namespace {

// Output with no line end is passed on at this length, to bound what the launcher holds.
constexpr size_t kLongestLine = size_t{1} << 20;

class Supervisor {
 public:
  Supervisor(Children& children, const LaunchOptions& options)
      : children_(children), options_(options), running_(options.nproc_per_node) {}

  int run() {
    while (running_ > 0) {
      for (const auto& event : children_.wait(grace_left())) {
        std::visit([this](const auto& happened) { on(happened); }, event);
      }
      if (const auto left = grace_left(); left && left->count() <= 0 && running_ > 0) {
        std::cerr << "tensorcall: killing the workers that did not stop in time\n";
        kill();
      }
    }
    return exit_code_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void on(const Children::Wrote& wrote) {
    std::string& unfinished = unfinished_[{wrote.child, wrote.to_stderr}];
    for (const char character : wrote.text) {
      if (character != '\n') {
        unfinished += character;
      }
      if (character == '\n' || unfinished.size() >= kLongestLine) {
        print(wrote.child, wrote.to_stderr, std::exchange(unfinished, {}));
      }
    }
  }

  void on(const Children::Exited& exited) {
    --running_;
    for (const bool to_stderr : {false, true}) {
      if (auto& unfinished = unfinished_[{exited.child, to_stderr}]; !unfinished.empty()) {
        print(exited.child, to_stderr, std::exchange(unfinished, {}));
      }
    }
    if (exit_code_ != 0) {
      return;
    }
    const bool is_expendable = options_.elastic && (options_.node_rank != 0 || exited.child != 0);
    if (exited.code != 0) {
      std::cerr << "tensorcall: rank " + rank_of(exited.child) + " " + exited.cause +
                       (running_ > 0 && !is_expendable ? "; stopping the other workers\n" : "\n");
    }
    if (exited.code != 0 && !is_expendable) {
      children_.ask_to_stop();
      begin_stopping(exited.code);
    } else if (options_.elastic && !is_expendable) {
      begin_stopping(0);  // The others have the grace period to end by themselves.
    }
  }

  void on(const Children::Interrupted& interrupted) {
    if (exit_code_ == 0) {
      begin_stopping(interrupted.code);
    } else if (interrupted_) {
      kill();
    }
    interrupted_ = true;
  }

  void begin_stopping(int exit_code) {
    exit_code_ = exit_code;
    asked_to_stop_at_ = Clock::now();
  }

  void kill() {
    children_.kill();
    asked_to_stop_at_.reset();
  }

  std::optional<std::chrono::milliseconds> grace_left() const {
    if (!asked_to_stop_at_) {
      return std::nullopt;
    }
    return options_.grace_period -
           std::chrono::floor<std::chrono::milliseconds>(Clock::now() - *asked_to_stop_at_);
  }

  std::string rank_of(int child) const { return std::to_string(job_rank(options_, child)); }

  void print(int child, bool to_stderr, const std::string& line) const {
    (to_stderr ? std::cerr : std::cout) << "[rank " + rank_of(child) + "] " + line + "\n"
                                        << std::flush;
  }

  Children& children_;
  const LaunchOptions& options_;
  int running_;
  int exit_code_ = 0;
  bool interrupted_ = false;
  std::optional<Clock::time_point> asked_to_stop_at_;
  std::map<std::pair<int, bool>, std::string> unfinished_;  // By child and stream.
};

}  // namespace

int supervise(Children& children, const LaunchOptions& options) {
  return Supervisor(children, options).run();
}

}  // namespace tensorcall::detail
