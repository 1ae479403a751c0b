#pragma once

#include <exception>
#include <optional>
#include <utility>

#include <tensorcall/rref/handle.h>

namespace tensorcall {
namespace detail {

using ItemWriter = c10::function_ref<void(Writer&)>;

RefHandlePtr make_queue(Runtime& agent, int64_t capacity);
/// Returns the queue with the timeout that a blocking call has in this thread's scope.
RefTarget for_blocking_call(RefTarget queue);
FuturePtr push_to_queue(const RefTarget& queue, ItemWriter write);
FuturePtr pop_from_queue(const RefTarget& queue, Decoder decode);
/// Returns an item that was popped and cannot be used to the head of the queue, even a closed one.
FuturePtr put_back_in_queue(const RefTarget& queue, ItemWriter write);
/// Waits for a push or a pop, and returns it. If the wait is interrupted, the work is cancelled.
FuturePtr finish_queue_call(FuturePtr call);
size_t size_of_queue(const RefTarget& queue);
void close_queue(const RefTarget& queue);

}  // namespace detail

/// Says of a failed push's error whether the item may be in the queue all the same. That is so only
/// if the queue's owner could not be asked: it was lost or silent, or this worker stopped.
bool may_have_been_stored(const std::exception& error);

/// A bounded queue that lives on one worker, its owner, for as long as any worker has a copy of it.
/// It is sent like a reference. Any thread of any worker may push and pop.
template <class T>
class Queue {
 public:
  using value_type = T;

  /// An empty handle. It can be assigned to, compared and sent.
  Queue() = default;
  /// Makes a queue on this worker.
  explicit Queue(int64_t capacity)
      : target_{detail::make_queue(*detail::scope_agent(), capacity)} {}
  explicit Queue(detail::RefTarget target) : target_(std::move(target)) {}

  bool valid() const { return target_.handle != nullptr; }
  WorkerInfo owner() const { return detail::owner_of(target_.handle); }

  /// The same queue, with its own timeout for each call. Zero is unlimited.
  [[nodiscard]] Queue with_timeout(Duration timeout) const {
    return Queue(detail::RefTarget{target_.handle, timeout});
  }

  /// Waits for room, and stores a copy. Throws a QueueClosedError once the queue is closed.
  void push(const T& item) const {
    detail::finish_queue_call(start_push(detail::for_blocking_call(target_), item))->value();
  }
  void push(const T& item, Duration timeout) const { with_timeout(timeout).push(item); }
  /// One worker's items are stored in the order of its pushes. Cancelling the future asks the owner
  /// to drop the item, and the future succeeds if that comes too late.
  Future<void> push_async(const T& item) const { return Future<void>(start_push(target_, item)); }

  /// Waits for the oldest item. Throws a QueueClosedError once the queue is closed and empty.
  T pop() const {
    return detail::take_result<T>(detail::finish_queue_call(
        detail::pop_from_queue(detail::for_blocking_call(target_), &detail::decode_value<T>)));
  }
  T pop(Duration timeout) const { return with_timeout(timeout).pop(); }
  /// A pop takes nothing if it times out, or is cancelled or dropped before it is done.
  [[nodiscard]] Future<T> pop_async() const {
    return Future<T>(detail::pop_from_queue(target_, &detail::decode_value<T>));
  }

  /// How many items it holds.
  size_t size() const { return detail::size_of_queue(target_); }
  /// Fails the pushes that wait and all later ones. The items that it holds can still be popped.
  void close() const { detail::close_queue(target_); }

  friend bool operator==(const Queue& a, const Queue& b) {
    return detail::refer_to_same_value(a.target_.handle, b.target_.handle);
  }

  /// This is for the library's own use.
  const detail::RefTarget& target() const { return target_; }

 private:
  static detail::FuturePtr start_push(const detail::RefTarget& queue, const T& item) {
    return detail::push_to_queue(queue, [&](Writer& out) { out.write(item); });
  }

  detail::RefTarget target_;
};

template <class T>
struct Codec<Queue<T>> {
  using Carried = T;
  static constexpr std::string_view name = "queue";
  static void encode(Writer& out, const Queue<T>& queue) {
    detail::write_ref(out, queue.target().handle);
  }
  static Queue<T> decode(Reader& in) { return Queue<T>(detail::RefTarget{detail::read_ref(in)}); }
};

}  // namespace tensorcall
