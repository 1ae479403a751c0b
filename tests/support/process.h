#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <sys/types.h>
#include <vector>

namespace tensorcall::test {

/// A fresh run of this test program, which calls one function in place of the tests.
///
/// The system kills it when the thread that started it ends, so a crash leaves nothing behind.
class Process {
 public:
  using Arguments = std::vector<std::string>;
  /// Returns the exit code. If it throws, the text is printed and the code is 1. Catch2's checks
  /// do not work in it.
  using Main = int (*)(const Arguments&);

  explicit Process(Main main, const Arguments& arguments = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  /// Sends SIGKILL, and returns once the process is gone.
  void kill();
  /// Freezes the process, and returns once it is frozen.
  void pause() const;
  void resume() const;
  /// The exit code, or 128 plus the fatal signal. Throws if the process does not end in time.
  int wait();

  /// For main(): in a process started by this class, runs its function.
  static std::optional<int> run_if_child(const Arguments& command_line);

 private:
  bool reap(int flags);

  pid_t id_ = 0;
  std::optional<int> code_;
};

/// Names a function of this program, or null, to another run of it. The program is loaded at
/// another address each time, so the name is a distance within it.
template <class F>
std::string function_to_text(F* function) {
  return function == nullptr ? ""
                             : std::to_string(reinterpret_cast<intptr_t>(function) -
                                              reinterpret_cast<intptr_t>(&Process::run_if_child));
}

template <class Pointer>
Pointer function_from_text(const std::string& text) {
  if (text.empty()) {
    return nullptr;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Pointer>(reinterpret_cast<intptr_t>(&Process::run_if_child) +
                                   std::stoll(text));
}

}  // namespace tensorcall::test
