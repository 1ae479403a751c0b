#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/generator.h>
#include <tensorcall/coordination/items.h>

namespace tensorcall::detail {

/// Returns the method by which a reader asks for the next values of a stream, under the name that
/// its calls have in errors, stats and traces.
const FunctionInfo& pull_method(const FunctionInfo& stream);
/// Returns whether that is the empty optional which ends a stream.
bool is_end_of_stream(const Bundle& item);

/// A stream on the worker that makes its values. It runs its source ahead of the reader until a
/// batch is full, and answers each of the reader's pulls with what it has, or with the next value.
/// The reader has the only reference to it, so dropping that or dying cancels it.
///
/// Any thread may call any method. `mutex_` guards what follows it, and nothing is completed or
/// destroyed under it.
class StreamProducer final : public Coordinator::Part,
                             public std::enable_shared_from_this<StreamProducer> {
 public:
  static void add_to(Registry& registry);

  /// Only the handler that returned the stream may make one.
  explicit StreamProducer(std::shared_ptr<StreamSource> source);

  void start();
  void cancel();

  void on_stop() override { cancel(); }
  void add_stats(Stats& stats) const override;

 private:
  Outcome pull();

  /// Has the pool run a step in that scope, and in a turn if the stream is a method's.
  void schedule(void (StreamProducer::*step)(), CallScope scope);
  void produce();
  void close_source();
  void on_pause(FutureState& next);
  /// Adds a snapshot of the value, or the reason why there can be none. Returns whether the source
  /// should go on.
  bool store(Value value);
  void store_error(std::exception_ptr error);
  /// Answers a pull that waits, if there is an answer, and releases the lock.
  void answer(std::unique_lock<std::mutex>& lock);

  // These need the lock.
  bool wants_values() const;
  Batch take_batch();

  const CallScope scope_;
  const FunctionInfo& pull_method_;
  const bool records_gradients_;
  const Limits& limits_;
  const uint64_t batch_bytes_;
  /// This stands for the source in the wait-for graph, and is never done.
  const FuturePtr progress_ = std::make_shared<FutureState>();
  const StreamSource::Sink sink_;
  uint64_t number_ = 0;
  /// Only the thread that runs the source uses this.
  Deadline end_of_slice_;

  mutable std::mutex mutex_;
  std::shared_ptr<StreamSource> source_;
  std::deque<Bundle> items_;
  uint64_t bytes_ = 0;
  /// This follows the devices' work on the items.
  Fence fence_;
  /// This comes after the items.
  std::exception_ptr error_;
  FuturePtr waiting_pull_;
  /// This is set from when `produce` is scheduled until the source pauses.
  bool is_running_ = true;
  bool has_ended_ = false;
  bool is_cancelled_ = false;
};

}  // namespace tensorcall::detail
