#include <cerrno>
#include <csignal>
#include <fcntl.h>
#include <fstream>
#include <sys/eventfd.h>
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

/// Returns whether it was blocked before.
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
    // One that this thread has earned meanwhile would strike now.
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

Descriptor duplicate(const Descriptor& descriptor) {
  return open_withheld("dup", [&] { return ::fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 0); });
}

std::string boot_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

Alarm::Alarm()
    : descriptor_(
          open_withheld("eventfd", [] { return ::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); })) {}

void Alarm::ring() const {
  ::eventfd_write(descriptor_.get(), 1);
}

void Alarm::reset() const {
  eventfd_t rings = 0;
  ::eventfd_read(descriptor_.get(), &rings);
}

}  // namespace tensorcall::detail
