#pragma once

#include <string>

namespace cartpole {

/// How to start another observer for this process's elastic run.
///
/// The job's token must not be printed or put on a command line. So this keeps it in a file in
/// memory, which only this user can open and which goes with this process.
class Invitation {
 public:
  Invitation();
  Invitation(const Invitation&) = delete;
  Invitation& operator=(const Invitation&) = delete;
  ~Invitation();

  /// A shell command for this host.
  [[nodiscard]] std::string command() const;

 private:
  int token_file_ = -1;
};

/// A name that no other live observer has, and that tells which process to kill:
/// "observer-HOST-PID".
std::string observer_name();

}  // namespace cartpole
