#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <tensorcall/base/time.h>

// libtorch keeps its modes for each thread. Here they belong to the work, whichever thread does it.

namespace tensorcall::detail {

/// The part of libtorch's thread state that follows a call into its handler.
struct Modes {
  struct Autocast {
    c10::DeviceType device;
    c10::ScalarType dtype;
    friend bool operator==(const Autocast&, const Autocast&) = default;
  };

  static Modes current();
  /// Only a pool task may call this, since it starts in the default modes and is reset after.
  void enter() const;

  friend bool operator==(const Modes&, const Modes&) = default;

  bool grad = true;
  bool inference = false;
  /// One entry for each type of device that has autocast on.
  std::vector<Autocast> autocast = {};
};

/// A snapshot of all of libtorch's thread state, for work that goes on later in this process. It
/// never changes, so any thread may use it.
class ThreadState {
 public:
  enum class Streams : uint8_t { LeftOut, Included };

  /// Captures this thread's state. The streams come with the current device.
  explicit ThreadState(Streams streams = Streams::LeftOut);

  /// Makes it this thread's. Each stream that becomes current waits for the one that it replaces.
  void install() const;

 private:
  struct Snapshot;
  std::shared_ptr<const Snapshot> snapshot_;
};

/// Gives each task of a pool thread the same state to start from. Only that thread uses it.
class TaskThreadState {
 public:
  TaskThreadState();

  void before_task();
  void after_task();

 private:
  ThreadState clean_;
  std::array<uint64_t, 4> clean_fingerprint_;
  uint64_t thread_count_changes_ = 0;
  Duration next_thread_count_check_ = {};
};

/// Lets the pools know at once if this thread has called `torch::set_num_threads`.
void note_thread_count();

}  // namespace tensorcall::detail
