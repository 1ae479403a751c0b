// The queues of work, and the order among them.
//
// One lock guards all streams and events, and the bookkeeping in each Block. Work runs under it, on
// the thread that forces it, so work must touch only CPU tensors and own no memory's DataPtr.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <c10/core/Stream.h>

namespace tensorcall::test::late {

struct Block;

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDeviceCount = 2;
/// On each device: the default stream, then a pool for each of two priorities.
inline constexpr int kStreamsInPool = 32;
inline constexpr int kStreamsOnDevice = 1 + 2 * kStreamsInPool;

/// A stream's number among those of all devices.
using QueueId = int;
QueueId queue_of(c10::Stream stream);

/// For some streams, a number of steps from their start.
using Positions = std::map<QueueId, std::int64_t>;

struct Event {
  QueueId queue = 0;
  /// What comes before the event, in its own stream and in those which that has waited for.
  Positions after;
  int queries = 0;
};

/// This thread's device and streams. An index of -1 means the current device.
c10::Device current_device();
void set_current_device(c10::DeviceIndex index) noexcept;
c10::Device resolve(c10::Device device);
c10::Stream current_stream(c10::Device device);
c10::Stream exchange_stream(c10::Stream stream);

using Blocks = std::vector<std::shared_ptr<Block>>;

/// What `work` throws goes to the thread that forces it.
void enqueue(c10::Stream stream, Blocks uses, std::function<void()> work);
/// How many pieces of queued work have run on a device.
std::int64_t work_done(c10::DeviceIndex index);

void record(Event& event, c10::Stream stream);
void wait(c10::Stream stream, const Event& event);
void wait(c10::Stream stream, c10::Stream other);
bool query(Event& event);
bool query(c10::Stream stream);
void synchronize(const Event& event);
void synchronize(c10::Stream stream);

/// Keeps `block` from reuse until `stream` has done with it.
void record_use(Block& block, c10::Stream stream);
/// Notes that the program has freed `block`.
void release(Block& block);

}  // namespace tensorcall::test::late
