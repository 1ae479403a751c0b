#pragma once

#include <string>
#include <vector>

namespace examples {

/// How to start another worker for this process's dynamic group.
///
/// The job's token must not be printed or put on a command line. So this keeps it in a file in
/// memory, which only this user can open and which goes with this process.
class Invitation {
 public:
  Invitation();
  Invitation(const Invitation&) = delete;
  Invitation& operator=(const Invitation&) = delete;
  ~Invitation();

  /// A shell command for this host, which runs this program with `flags`.
  [[nodiscard]] std::string command(const std::vector<std::string>& flags) const;

 private:
  int token_file_ = -1;
};

/// A name that no other live worker has, and that tells which process to kill:
/// "ROLE-HOST-PID".
std::string unique_name(const std::string& role);

}  // namespace examples
