#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <c10/util/FunctionRef.h>

// The POSIX calls about descriptors and this process. Failures are std::system_error.

namespace tensorcall::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Gloo writes to sockets without suppressing SIGPIPE, so a dead peer would kill this process.
/// Threads that start while this lives inherit the block, which leaves the program's own handling
/// of the signal alone.
class SigpipeBlock {
 public:
  SigpipeBlock();
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;
  ~SigpipeBlock();

 private:
  bool was_blocked_;
};

/// The id differs in a forked child, which has the descriptors and none of the threads.
int64_t process_id();

/// Returns a system call's result, or throws if it is negative.
int check_call(int result, const char* action);

/// Makes a system call that returns a new descriptor at once, and withholds that from children.
/// If the call fails, the result is empty and `errno` says why.
Descriptor open_withheld(c10::function_ref<int()> open);
/// This overload does the same, but a failure is a std::system_error that names `action`.
Descriptor open_withheld(const char* action, c10::function_ref<int()> open);
Descriptor duplicate(const Descriptor& descriptor);
/// Raises the soft limit on descriptors to `wanted`, as far as the hard limit allows. Returns the
/// limit that holds afterwards.
uint64_t raise_descriptor_limit(uint64_t wanted);
int64_t user_id();
/// Returns an id of the running kernel's boot, which is empty if the system does not say.
std::string boot_id();

/// Lets one thread end another's wait for descriptors.
class EventFd {
 public:
  EventFd();

  /// The descriptor is readable from a `notify` until the next `reset`.
  const Descriptor& descriptor() const { return descriptor_; }
  void notify() const;
  void reset() const;

 private:
  Descriptor descriptor_;
};

}  // namespace tensorcall::detail
