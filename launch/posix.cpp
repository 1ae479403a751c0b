#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <thread>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/launch/posix.h>

namespace tensorcall::detail {
namespace {

constexpr int kSignalExitBase = 128;
constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
constexpr std::array kRelayedSignals = {SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};

int checked(int result, const char* action) {
  if (result < 0) {
    throw Error(std::string("the launcher cannot ") + action + ": " +
                std::generic_category().message(errno));
  }
  return result;
}

struct PipeEnds {
  Descriptor read;
  Descriptor write;
};

PipeEnds open_pipe(int flags = 0) {
  std::array<int, 2> fds{};
  checked(::pipe2(fds.data(), O_CLOEXEC | flags), "open a pipe");
  return {Descriptor(fds[0]), Descriptor(fds[1])};
}

// Takes what is in the pipe now, so that a writer that never pauses cannot hold us here.
std::string read_available(const Descriptor& pipe) {
  int size = 0;
  if (pipe.get() < 0 || ::ioctl(pipe.get(), FIONREAD, &size) < 0 || size == 0) {
    return {};
  }
  std::string text(size, '\0');
  text.resize(std::max<ssize_t>(::read(pipe.get(), text.data(), text.size()), 0));
  return text;
}

// Turns signals into bytes on a pipe while it lives.
class SignalInbox {
 public:
  SignalInbox() {
    int none = -1;
    if (!write_end.compare_exchange_strong(none, pipe_.write.get())) {
      throw UsageError("launch() is already running in this process");
    }
    take_over(SIGCHLD);
    for (const auto& signals : {kStopSignals, kRelayedSignals}) {
      for (const int signal : signals) {
        take_over(signal);
      }
    }
    // A mask is inherited, and this one would hide the end of every worker.
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    ::pthread_sigmask(SIG_UNBLOCK, &child_ended, &previous_mask_);
  }
  SignalInbox(const SignalInbox&) = delete;
  SignalInbox& operator=(const SignalInbox&) = delete;
  ~SignalInbox() {
    ::pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr);
    for (const auto& [signal, action] : previous_) {
      ::sigaction(signal, &action, nullptr);
    }
    write_end = -1;
  }

  const Descriptor& pipe() const { return pipe_.read; }

 private:
  static void post(int signal) {
    const int saved = errno;
    const auto byte = static_cast<char>(signal);
    [[maybe_unused]] const auto written = ::write(write_end, &byte, 1);
    errno = saved;
  }

  void take_over(int signal) {
    ::sigaction(signal, nullptr, &previous_[signal]);
    if (signal != SIGCHLD && previous_[signal].sa_handler == SIG_IGN) {
      return;  // As under nohup.
    }
    struct sigaction action = {};
    action.sa_handler = post;
    action.sa_flags = SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }

  static inline std::atomic<int> write_end = -1;
  PipeEnds pipe_ = open_pipe(O_NONBLOCK);
  std::map<int, struct sigaction> previous_;
  sigset_t previous_mask_ = {};
};

void reap(pid_t pid) {
  while (::waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
  }
}

// A process group whose leader only waits for a pipe from us to close, and then kills the group.
// That covers grandchildren and a SIGKILL of the launcher, and keeps the group's id from reuse.
class GuardedGroup {
 public:
  GuardedGroup() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    leader_ = ::fork();
    if (leader_ == 0) {
      guard();
    }
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    checked(leader_, "start a process");
    ::setpgid(leader_, leader_);
  }
  GuardedGroup(const GuardedGroup&) = delete;
  GuardedGroup& operator=(const GuardedGroup&) = delete;
  ~GuardedGroup() {
    send(SIGKILL);
    reap(leader_);
  }

  pid_t id() const { return leader_; }
  void send(int signal) const { ::kill(-leader_, signal); }

 private:
  // Runs after a fork, so it may make async-signal-safe calls only.
  [[noreturn]] void guard() const {
    ::setpgid(0, 0);
#ifdef __linux__
    ::prctl(PR_SET_NAME, "worker-guard");  // Survives the launcher being killed by name.
#endif
    ::close(lifeline_.write.get());
    char byte = 0;
    while (::read(lifeline_.read.get(), &byte, 1) < 0 && errno == EINTR) {
    }
    ::kill(-::getpid(), SIGKILL);
    ::_exit(1);
  }

  PipeEnds lifeline_ = open_pipe();
  pid_t leader_ = -1;
};

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      entries.emplace_back(*entry);
    }
  }
  for (const auto& [name, value] : variables) {
    entries.emplace_back(name).append("=").append(value);
  }
  return entries;
}

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

Children::Exited describe_exit(int child, int status) {
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): one launcher runs at a time.
    const std::string name = ::strsignal(signal);
    return {child, kSignalExitBase + signal,
            "was killed by signal " + std::to_string(signal) + " (" + name + ")"};
  }
  return {child, WEXITSTATUS(status), "exited with code " + std::to_string(WEXITSTATUS(status))};
}

}  // namespace

std::string own_program(const std::string& fallback) {
  std::error_code error;
  const auto path = std::filesystem::read_symlink("/proc/self/exe", error);
  return error ? fallback : path.string();
}

struct ReservedPort::State {
  Descriptor socket = bind_to({"127.0.0.1", 0});
};

ReservedPort::ReservedPort() : state_(std::make_unique<State>()) {}

ReservedPort::~ReservedPort() = default;

int ReservedPort::number() const {
  return local_endpoint(state_->socket).port;
}

struct Children::State {
  struct Child {
    pid_t pid = 0;  // 0 once reaped.
    // Standard output and error. We keep the write ends too, so a pipe never polls as hung up.
    std::array<PipeEnds, 2> output;
  };

  void relay_signals(std::vector<Event>& events) const {
    for (const char signal : read_available(signals.pipe())) {
      if (signal == SIGCHLD) {
        continue;
      }
      group.send(signal);
      if (signal == SIGTSTP) {
        ::kill(::getpid(), SIGSTOP);
      } else if (std::ranges::count(kStopSignals, signal) > 0) {
        events.emplace_back(Interrupted{kSignalExitBase + signal});
      }
    }
  }

  void collect(int index, std::vector<Event>& events) {
    Child& child = children[index];
    int status = 0;
    const pid_t exited =
        child.pid == 0 ? 0 : checked(::waitpid(child.pid, &status, WNOHANG), "wait for a worker");
    for (const bool to_stderr : {false, true}) {
      if (auto text = read_available(child.output[to_stderr ? 1 : 0].read); !text.empty()) {
        events.emplace_back(Wrote{index, to_stderr, std::move(text)});
      }
    }
    if (exited != 0) {
      child.pid = 0;
      events.emplace_back(describe_exit(index, status));
    }
  }

  SignalInbox signals;
  GuardedGroup group;
  std::vector<Child> children;
};

Children::Children() : state_(std::make_unique<State>()) {}

Children::~Children() {
  kill();
  for (const auto& child : state_->children) {
    if (child.pid != 0) {
      reap(child.pid);
    }
  }
}

void Children::start(const std::vector<std::string>& command, const Variables& variables,
                     bool capture_output) {
  State::Child child;
  if (capture_output) {
    child.output = {open_pipe(), open_pipe()};
  }
  const auto environment = environment_with(variables);
  const auto argv = c_strings(command);
  const auto envp = c_strings(environment);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  // The terminal would stop a group other than its foreground one that read from it.
  if (!state_->children.empty() || ::isatty(STDIN_FILENO) != 0) {
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  if (capture_output) {
    ::posix_spawn_file_actions_adddup2(&actions, child.output[0].write.get(), STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, child.output[1].write.get(), STDERR_FILENO);
  }
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  ::posix_spawnattr_setpgroup(&attributes, state_->group.id());
  const int error =
      ::posix_spawnp(&child.pid, argv[0], &actions, &attributes, argv.data(), envp.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);

  if (error != 0) {
    throw UsageError("cannot run " + command[0] + ": " + std::generic_category().message(error));
  }
  state_->children.push_back(std::move(child));
}

std::vector<Children::Event> Children::wait(std::optional<std::chrono::milliseconds> timeout) {
  std::vector<pollfd> watched = {{state_->signals.pipe().get(), POLLIN, 0}};
  for (const auto& child : state_->children) {
    for (const auto& pipe : child.output) {
      if (pipe.read.get() >= 0) {
        watched.push_back({pipe.read.get(), POLLIN, 0});
      }
    }
  }
  const auto limit = timeout ? std::clamp<int64_t>(timeout->count(), 0, INT_MAX) : -1;
  const int ready = ::poll(watched.data(), watched.size(), static_cast<int>(limit));
  checked(ready < 0 && errno == EINTR ? 0 : ready, "wait for the workers");

  std::vector<Event> events;
  state_->relay_signals(events);
  for (int index = 0; std::cmp_less(index, state_->children.size()); ++index) {
    state_->collect(index, events);
  }
  return events;
}

void Children::ask_to_stop() {
  state_->group.send(SIGTERM);
}

void Children::kill() {
  state_->group.send(SIGKILL);
  for (const auto& child : state_->children) {
    if (child.pid != 0) {
      ::kill(child.pid, SIGKILL);  // It may have left the group.
    }
  }
}

}  // namespace tensorcall::detail
