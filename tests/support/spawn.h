// What Process and Program have in common.
#pragma once

#include <algorithm>
#include <spawn.h>
#include <string>
#include <sys/wait.h>
#include <vector>

namespace tensorcall::test {

/// As posix_spawn takes its arguments and its environment.
inline std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

/// As a shell gives it: 128 plus the signal, if one killed the process.
inline int exit_code_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace tensorcall::test
