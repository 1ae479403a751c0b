#include <algorithm>
#include <cerrno>
#include <csignal>
#include <fcntl.h>
#include <fstream>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <system_error>
#include <unistd.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/base/system.h>

namespace tensorcall::detail {
namespace {

sigset_t only_sigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  return signals;
}

/// Returns whether SIGPIPE was blocked before.
bool mask_sigpipe(int how) {
  const sigset_t signals = only_sigpipe();
  sigset_t before;
  ::pthread_sigmask(how, &signals, &before);
  return sigismember(&before, SIGPIPE) == 1;
}

}  // namespace

SigpipeBlock::SigpipeBlock() : was_blocked_(mask_sigpipe(SIG_BLOCK)) {}

SigpipeBlock::~SigpipeBlock() {
  if (!was_blocked_) {
    // A SIGPIPE that this thread has caused meanwhile is pending, and unblocking would deliver it.
    const sigset_t signals = only_sigpipe();
    const timespec no_time{};
    ::sigtimedwait(&signals, nullptr, &no_time);
    mask_sigpipe(SIG_UNBLOCK);
  }
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) {
    close_descriptor(fd_);
  }
}

int64_t process_id() {
  return ::getpid();
}

int check_call(int result, const char* action) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), action);
  }
  return result;
}

int64_t user_id() {
  return ::getuid();
}

Descriptor open_withheld(c10::function_ref<int()> open) {
  Descriptor descriptor;  // It comes first, since closing it takes the lock.
  const auto lock = lock_out_fork();
  if (const int fd = open(); fd >= 0) {
    descriptor = Descriptor(fd);
    withhold_locked(fd);
  }
  return descriptor;
}

Descriptor open_withheld(const char* action, c10::function_ref<int()> open) {
  Descriptor descriptor = open_withheld(open);
  check_call(descriptor.get(), action);
  return descriptor;
}

Descriptor duplicate(const Descriptor& descriptor) {
  return open_withheld("dup", [&] { return ::fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 0); });
}

uint64_t raise_descriptor_limit(uint64_t wanted) {
  rlimit limit{};
  check_call(::getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  const rlimit raised{std::min<rlim_t>(wanted, limit.rlim_max), limit.rlim_max};
  return limit.rlim_cur < raised.rlim_cur && ::setrlimit(RLIMIT_NOFILE, &raised) == 0
             ? raised.rlim_cur
             : limit.rlim_cur;
}

std::string boot_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

EventFd::EventFd()
    : descriptor_(
          open_withheld("eventfd", [] { return ::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); })) {}

void EventFd::notify() const {
  ::eventfd_write(descriptor_.get(), 1);
}

void EventFd::reset() const {
  eventfd_t count = 0;
  ::eventfd_read(descriptor_.get(), &count);
}

}  // namespace tensorcall::detail
