#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <tensorcall/agent/runtime/future_state.h>

namespace tensorcall::detail {

/// Where the values of a Stream come from. Each is a `std::optional`, which is empty at the end.
/// One thread at a time may ask for values, and any may close it.
class StreamSource {
 public:
  /// Takes a value, and returns whether it wants another at once.
  using Sink = std::function<bool(Value)>;

  virtual ~StreamSource();

  /// Throws a UsageError if the future of the value before is not done. The end, or an error, comes
  /// again for each further call. A source may give its values to the sink instead, which saves a
  /// switch of the thread's state for each. The future then has no value, and is done when the sink
  /// has had enough. The sink must live until then.
  virtual FuturePtr next(const Sink* sink) = 0;
  /// Gives up the rest.
  virtual void close() = 0;

  /// Keeps what the source may refer to for as long as it lives.
  void keep(std::shared_ptr<void> object) { kept_.push_back(std::move(object)); }

 protected:
  [[noreturn]] static void throw_still_waiting();
  static std::exception_ptr dropped_error();

 private:
  std::vector<std::shared_ptr<void>> kept_;
};

/// Closes a source when it is destroyed.
class StreamHandle {
 public:
  StreamHandle() = default;
  explicit StreamHandle(std::shared_ptr<StreamSource> source) : source_(std::move(source)) {}
  StreamHandle(StreamHandle&&) noexcept = default;
  StreamHandle& operator=(StreamHandle&& other) noexcept;
  ~StreamHandle();

  bool valid() const { return source_ != nullptr; }
  /// Throws a UsageError if the handle is empty, or is a forked child's copy.
  StreamSource& source() const;
  /// The caller must close the source.
  std::shared_ptr<StreamSource> release() &&;

 private:
  std::shared_ptr<StreamSource> source_;
  ForkGuard fork_guard_;
};

/// A source whose values come from a user's code, which runs only while a value is wanted. That
/// code has an autograd context and a thread state of its own, whichever thread resumes it.
///
/// The code may end a wait on another thread than the reader's, so `mutex_` guards the state.
class Generator : public StreamSource, public std::enable_shared_from_this<Generator> {
 public:
  FuturePtr next(const Sink* sink) final;
  /// Destroys the code at once if it is paused. Otherwise it ends the code's wait, if there is one,
  /// and destroys the code at its next value.
  void close() final;

  // The code calls these. After any but `offer` it may be resumed or destroyed, even by this thread
  // and before the call returns, so it must have suspended.

  /// Returns true if the code should go on. Otherwise it must yield what is left of the value.
  bool offer(Value& value) const { return sink_ != nullptr && (*sink_)(std::exchange(value, {})); }
  void yield(Value value) { pause(std::move(value), nullptr, /*is_last=*/false); }
  /// `end` is the empty optional, and is not used if there is an error.
  void finish(Value end, std::exception_ptr error) {
    pause(std::move(end), std::move(error), /*is_last=*/true);
  }
  /// Resumes the code once the future is done or the stream is closed. If the code `owns` the
  /// future, closing cancels it.
  void await(const FuturePtr& future, bool owns);

 protected:
  Generator() { save_state(); }

  /// Neither may throw.
  virtual void resume() = 0;
  virtual void destroy() = 0;

 private:
  void pause(Value value, std::exception_ptr error, bool is_last);
  void save_state();
  void in_own_state(void (Generator::*step)());

  // Only the thread that runs the code, or resumes it, uses these.
  const Sink* sink_ = nullptr;
  std::shared_ptr<Runtime> agent_;
  uint64_t context_ = 0;
  ThreadState state_;

  std::mutex mutex_;
  /// This is set while the code runs or waits.
  std::shared_ptr<Generator> self_;
  /// The future of the value that is being made, or of the end.
  FuturePtr next_;
  /// During a wait: the future that resumes the code, and the awaited one if the code owns it.
  FuturePtr woken_;
  FuturePtr owned_;
  bool is_closed_ = false;
  bool has_ended_ = false;
};

}  // namespace tensorcall::detail
