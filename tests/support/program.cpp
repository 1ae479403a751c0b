#include "support/program.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <fcntl.h>
#include <poll.h>
#include <regex>
#include <stdexcept>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

#include "support/spawn.h"

namespace tensorcall::test {
namespace {

// Ten times what the longest takes on an idle machine.
constexpr auto kTimeLimit = std::chrono::seconds(280);

std::vector<std::string> environment_with(std::vector<std::string> settings) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::none_of(std::array{"TENSORCALL_", "RANK=", "WORLD_SIZE=", "MASTER_"},
                             [&](const char* prefix) { return text.starts_with(prefix); })) {
      settings.emplace_back(text);
    }
  }
  return settings;
}

}  // namespace

double Finished::figure(const std::string& pattern) const {
  std::smatch match;
  if (!std::regex_search(output, match, std::regex(pattern))) {
    throw std::runtime_error("nothing matches " + pattern + " in:\n" + output);
  }
  std::string digits = match[1];
  std::erase(digits, ',');
  return std::stod(digits);
}

Program::Program(const std::vector<std::string>& command, const std::vector<std::string>& settings)
    : deadline_(std::chrono::steady_clock::now() + kTimeLimit) {
  // Workers that outlive the program become our children, where finish() can see them.
  std::array<int, 2> ends{};
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 || ::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  // A test run in the background has inherited an ignored SIGINT.
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> arguments = command;
  std::vector<std::string> environment = environment_with(settings);
  const int error =
      ::posix_spawn(&pid_, command.at(0).c_str(), &actions, &attributes,
                    null_terminated(arguments).data(), null_terminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) {
    ::close(ends[0]);
    throw std::system_error(error, std::generic_category(), command.at(0));
  }
  output_pipe_ = ends[0];
}

Program::~Program() {
  // Once the group has no child of ours left, its id may be another's.
  while (::waitpid(-pid_, nullptr, WNOHANG) >= 0) {
    ::kill(-pid_, SIGKILL);
    ::waitpid(-pid_, nullptr, 0);
  }
  ::close(output_pipe_);
}

void Program::wait_for_output(std::string_view text) {
  while (output_.find(text) == std::string::npos) {
    if (!read_more()) {
      throw std::runtime_error("the program ended early, having printed:\n" + output_);
    }
  }
}

std::string Program::next_match(const std::string& pattern) {
  const std::regex wanted(pattern);
  while (true) {
    const std::size_t end = output_.find('\n', next_line_);
    if (end != std::string::npos) {
      const std::string line = output_.substr(next_line_, end - next_line_);
      next_line_ = end + 1;
      if (std::smatch match; std::regex_search(line, match, wanted)) {
        return match[match.size() > 1 ? 1 : 0];
      }
    } else if (!read_more()) {
      throw std::runtime_error("the program ended before " + pattern + ", in:\n" + output_);
    }
  }
}

void Program::press_ctrl_c() const {
  ::kill(-pid_, SIGINT);
}

Finished Program::finish() {
  while (read_more()) {
  }
  int status = 0;
  ::waitpid(pid_, &status, 0);
  siginfo_t child{};
  return {.exit_code = exit_code_of(status),
          .was_killed = WIFSIGNALED(status),
          .output = output_,
          .left_processes = ::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0};
}

bool Program::read_more() {
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline_ - std::chrono::steady_clock::now());
  pollfd readable{.fd = output_pipe_, .events = POLLIN, .revents = 0};
  if (left.count() <= 0 || ::poll(&readable, 1, static_cast<int>(left.count())) <= 0) {
    throw std::runtime_error("the program is still running, having printed:\n" + output_);
  }
  std::array<char, 4096> buffer{};
  const ssize_t size = ::read(output_pipe_, buffer.data(), buffer.size());
  output_.append(buffer.data(), std::max<ssize_t>(size, 0));
  return size > 0;
}

}  // namespace tensorcall::test
