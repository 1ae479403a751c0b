// Runs programs other than the test's own. The library is tensorcall_test_programs.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <sys/types.h>
#include <vector>

namespace tensorcall::test {

struct Finished {
  int exit_code = 0;  ///< As a shell gives it: 128 plus the signal, if one killed the program.
  bool was_killed = false;
  std::string output;  ///< Standard output and standard error together.
  bool left_processes = false;

  /// The number, such as "1,234.5", in the one group of `pattern`. Throws if there is none.
  double figure(const std::string& pattern) const;
};

/// A program run as a shell runs a job, in a process group of its own. Waits throw after 280 s.
/// `left_processes` takes every child of this process to be part of it, other Programs included.
class Program {
 public:
  /// `settings` are "NAME=value" entries. No other setting of tensorcall's is inherited.
  explicit Program(const std::vector<std::string>& command,
                   const std::vector<std::string>& settings = {});
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  void wait_for_output(std::string_view text);

  /// Waits for a whole line that matches, after the one that this found last. Returns the first
  /// group of `pattern`, or the whole match if it has none.
  std::string next_match(const std::string& pattern);

  pid_t id() const { return pid_; }

  /// Sends SIGINT to the whole job, as Ctrl-C does.
  void press_ctrl_c() const;

  Finished finish();

 private:
  /// Returns false at the end of the output.
  bool read_more();

  pid_t pid_ = 0;
  int output_pipe_ = -1;
  std::string output_;
  std::size_t next_line_ = 0;
  std::chrono::steady_clock::time_point deadline_;
};

}  // namespace tensorcall::test
