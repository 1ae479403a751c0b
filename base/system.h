#pragma once

#include <cstdint>
#include <string>
#include <utility>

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

/// TensorPipe, Gloo and the store write to sockets without suppressing SIGPIPE, so a dead peer
/// would kill this process. Threads that start while this lives inherit the block, which leaves the
/// program's own handling of the signal alone.
class SigpipeBlock {
 public:
  SigpipeBlock();
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;
  ~SigpipeBlock();

 private:
  bool was_blocked_;
};

/// Differs in a forked child, which has the descriptors and none of the threads.
int64_t process_id();

/// Returns a system call's result, or throws if it is negative.
int check_call(int result, const char* action);

Descriptor duplicate(const Descriptor& descriptor);
int64_t user_id();
/// Equal for two processes under one running kernel. Empty if the system does not say.
std::string boot_id();

/// Lets one thread end another's wait for descriptors.
class Alarm {
 public:
  Alarm();

  /// Has input from `ring` until `reset`.
  const Descriptor& descriptor() const { return descriptor_; }
  void ring() const;
  void reset() const;

 private:
  Descriptor descriptor_;
};

}  // namespace tensorcall::detail
