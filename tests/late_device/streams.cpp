#include "late_device/streams.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>
#include <variant>

#include "late_device/late_device.h"
#include "late_device/memory.h"

namespace tensorcall::test::late {
namespace {

constexpr int kIdleQueries = 2;

struct Work {
  Blocks uses;
  std::function<void()> run;
};
struct Wait {
  QueueId queue;
  std::int64_t position;
};
struct Gate {
  std::shared_ptr<bool> held;
};
using Step = std::variant<Work, Wait, Gate>;

struct Queue {
  std::deque<Step> steps;
  std::int64_t done = 0;
  /// What the next step to be queued comes after, in this stream and in others.
  Positions after;
  int queries = 0;
};

struct Timeline {
  std::mutex mutex;
  std::condition_variable gate_opened;
  std::array<Queue, std::size_t{kDeviceCount} * kStreamsOnDevice> queues;
  std::array<std::int64_t, kDeviceCount> work_done{};
  std::int64_t reused_blocks = 0;
};

// Never destroyed: autograd's threads and static tensors outlive the statics of this library.
Timeline& timeline() {
  static auto* const instance = new Timeline;
  return *instance;
}

Queue& queue(QueueId id) {
  return timeline().queues.at(id);
}

thread_local c10::DeviceIndex this_threads_device = 0;
thread_local std::array<c10::StreamId, kDeviceCount> this_threads_streams{};

std::int64_t position_in(const Positions& positions, QueueId id) {
  const auto found = positions.find(id);
  return found == positions.end() ? 0 : found->second;
}

std::int64_t push(QueueId id, Step step) {
  queue(id).steps.push_back(std::move(step));
  queue(id).queries = 0;
  return ++queue(id).after[id];
}

// Runs a stream's steps up to `position`. Returns false if a Hold is in the way.
bool advance(QueueId id, std::int64_t position) {
  Queue& own = queue(id);
  while (own.done < position) {
    if (const auto* gate = std::get_if<Gate>(&own.steps.front()); gate && *gate->held) {
      return false;
    }
    if (const auto* other = std::get_if<Wait>(&own.steps.front());
        other && !advance(other->queue, other->position)) {
      return false;
    }
    const Step step = std::move(own.steps.front());
    own.steps.pop_front();
    ++own.done;
    if (const auto* work = std::get_if<Work>(&step)) {
      for (const auto& block : work->uses) {
        if (block->lost_to.contains(id)) {
          block->poison();
        }
      }
      ++timeline().work_done.at(id / kStreamsOnDevice);
      work->run();
    }
  }
  return true;
}

bool poll(QueueId id, std::int64_t position, int& queries) {
  return queue(id).done >= position || (++queries > kIdleQueries && advance(id, position));
}

void finish(std::unique_lock<std::mutex>& lock, QueueId id, std::int64_t position) {
  timeline().gate_opened.wait(lock, [&] { return advance(id, position); });
}

void lose(Block& block, QueueId id) {
  timeline().reused_blocks += block.lost_to.empty() ? 1 : 0;
  block.lost_to.insert(id);
}

}  // namespace

QueueId queue_of(c10::Stream stream) {
  TORCH_CHECK(stream.id() >= 0 && stream.id() < kStreamsOnDevice, "there is no ", stream);
  return resolve(stream.device()).index() * kStreamsOnDevice + static_cast<int>(stream.id());
}

c10::Device current_device() {
  return {kDeviceType, this_threads_device};
}

void set_current_device(c10::DeviceIndex index) noexcept {
  if (index >= 0 && index < kDeviceCount) {
    this_threads_device = index;
  }
}

c10::Device resolve(c10::Device device) {
  TORCH_CHECK(device.type() == kDeviceType && device.index() < kDeviceCount, device,
              " is not one of the late devices");
  return device.has_index() ? device : current_device();
}

c10::Stream current_stream(c10::Device device) {
  device = resolve(device);
  return c10::Stream(c10::Stream::UNSAFE, device, this_threads_streams.at(device.index()));
}

c10::Stream exchange_stream(c10::Stream stream) {
  const c10::Stream previous = current_stream(stream.device());
  this_threads_streams.at(previous.device_index()) = stream.id();
  return previous;
}

void enqueue(c10::Stream stream, Blocks uses, std::function<void()> work) {
  const QueueId id = queue_of(stream);
  std::erase(uses, nullptr);
  const std::scoped_lock lock(timeline().mutex);
  const std::int64_t position = push(id, Work{uses, std::move(work)});
  for (const auto& block : uses) {
    block->last_uses[id] = position;
    if (block->freed) {
      lose(*block, id);
    }
  }
}

std::int64_t work_done(c10::DeviceIndex index) {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().work_done.at(index);
}

void record(Event& event, c10::Stream stream) {
  const QueueId id = queue_of(stream);
  const std::scoped_lock lock(timeline().mutex);
  event = {.queue = id, .after = queue(id).after};
}

void wait(c10::Stream stream, const Event& event) {
  const QueueId id = queue_of(stream);
  const std::scoped_lock lock(timeline().mutex);
  const std::int64_t position = position_in(event.after, event.queue);
  if (id == event.queue || queue(event.queue).done >= position) {
    return;
  }
  push(id, Wait{event.queue, position});
  for (const auto& [other, reached] : event.after) {
    std::int64_t& known = queue(id).after[other];
    known = std::max(known, reached);
  }
}

void wait(c10::Stream stream, c10::Stream other) {
  Event event;
  record(event, other);
  wait(stream, event);
}

bool query(Event& event) {
  const std::scoped_lock lock(timeline().mutex);
  return poll(event.queue, position_in(event.after, event.queue), event.queries);
}

bool query(c10::Stream stream) {
  const QueueId id = queue_of(stream);
  const std::scoped_lock lock(timeline().mutex);
  return poll(id, position_in(queue(id).after, id), queue(id).queries);
}

void synchronize(const Event& event) {
  std::unique_lock lock(timeline().mutex);
  finish(lock, event.queue, position_in(event.after, event.queue));
}

void synchronize(c10::Stream stream) {
  const QueueId id = queue_of(stream);
  std::unique_lock lock(timeline().mutex);
  finish(lock, id, position_in(queue(id).after, id));
}

void record_use(Block& block, c10::Stream stream) {
  const QueueId id = queue_of(stream);
  const std::scoped_lock lock(timeline().mutex);
  block.keepers.insert(id);
}

void release(Block& block) {
  const std::scoped_lock lock(timeline().mutex);
  block.freed = true;
  for (const auto& use : block.last_uses) {
    const auto comes_after = [&](QueueId keeper) {
      return position_in(queue(keeper).after, use.first) >= use.second;
    };
    if (queue(use.first).done < use.second && std::ranges::none_of(block.keepers, comes_after)) {
      lose(block, use.first);
    }
  }
}

Hold::Hold(c10::Stream stream) : held_(std::make_shared<bool>(true)) {
  const QueueId id = queue_of(stream);
  const std::scoped_lock lock(timeline().mutex);
  push(id, Gate{held_});
}

Hold::~Hold() {
  const std::scoped_lock lock(timeline().mutex);
  *held_ = false;
  timeline().gate_opened.notify_all();
}

std::int64_t reused_blocks() {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().reused_blocks;
}

}  // namespace tensorcall::test::late
