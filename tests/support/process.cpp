#include "support/process.h"

#include <csignal>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

#include "support/patience.h"
#include "support/spawn.h"

namespace tensorcall::test {
namespace {

// A child's command line: the program, this flag, the parent's id, the function, its arguments.
constexpr std::string_view kChildFlag = "--child-of";
constexpr int kFirstArgument = 4;

}  // namespace

Process::Process(Main main, const Arguments& arguments) {
  Arguments words{std::filesystem::read_symlink("/proc/self/exe"), std::string(kChildFlag),
                  std::to_string(::getpid()), function_to_text(main)};
  words.insert(words.end(), arguments.begin(), arguments.end());
  // This link still leads to the running program after a build has replaced its file.
  if (const int error = ::posix_spawn(&id_, "/proc/self/exe", nullptr, nullptr,
                                      null_terminated(words).data(), environ)) {
    throw std::system_error(error, std::generic_category(), "cannot start a process");
  }
}

Process::~Process() {
  kill();
}

void Process::kill() {
  if (!code_) {
    ::kill(id_, SIGKILL);
    reap(0);
  }
}

void Process::pause() const {
  ::kill(id_, SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, static_cast<id_t>(id_), &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Process::resume() const {
  ::kill(id_, SIGCONT);
}

int Process::wait() {
  if (!eventually([this] { return reap(WNOHANG); })) {
    throw std::runtime_error("process " + std::to_string(id_) + " does not end");
  }
  return *code_;
}

bool Process::reap(int flags) {
  if (int status = 0; !code_ && ::waitpid(id_, &status, flags) == id_) {
    code_ = exit_code_of(status);
  }
  return code_.has_value();
}

std::optional<int> Process::run_if_child(const Arguments& command_line) {
  if (command_line.size() < kFirstArgument || command_line[1] != kChildFlag) {
    return std::nullopt;
  }
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (std::to_string(::getppid()) != command_line[2]) {
    return 1;  // The parent died while this process was loading.
  }
  try {
    return function_from_text<Main>(command_line[3])(
        {command_line.begin() + kFirstArgument, command_line.end()});
  } catch (const std::exception& error) {
    std::cerr << "process " << ::getpid() << " failed: " << error.what() << '\n';
    return 1;
  }
}

}  // namespace tensorcall::test
