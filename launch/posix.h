// All that the launcher asks of the operating system.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace tensorcall::detail {

using Variables = std::map<std::string, std::string>;

/// The path of the running program, or `fallback` where the system does not tell.
std::string own_program(const std::string& fallback);

/// A free loopback port. It stays bound, so that the system gives it to nobody else, and does not
/// listen, so that rank 0 can.
class ReservedPort {
 public:
  ReservedPort();
  ~ReservedPort();

  int number() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Child processes and their descendants, none of which outlives this object or this process.
/// It takes over the process's signals, so there is one at a time, used by one thread.
class Children {
 public:
  struct Exited {
    int child;
    int code;           // As a shell would report it.
    std::string cause;  // Such as "exited with code 3".
  };
  struct Wrote {
    int child;
    bool to_stderr;
    std::string text;
  };
  /// A signal asked this process to stop. The children have been sent it too.
  struct Interrupted {
    int code;
  };
  using Event = std::variant<Exited, Wrote, Interrupted>;

  Children();
  ~Children();

  /// Starts the next child; they count from 0. `variables` go on top of this process's own.
  void start(const std::vector<std::string>& command, const Variables& variables,
             bool capture_output);

  /// Waits until something may have happened. A child's output comes before its exit.
  std::vector<Event> wait(std::optional<std::chrono::milliseconds> timeout);

  void ask_to_stop();
  void kill();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorcall::detail
