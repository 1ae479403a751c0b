#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <tensorcall/coordination/stream.h>
#include <tensorcall/coordination/stream_producer.h>
#include <tensorcall/rref/references.h>

namespace tensorcall::detail {
namespace {

/// The reader's end of a stream that a StreamProducer makes. It has the batch that is being read,
/// and one pull for the batch after it.
///
/// A pull's reply comes on any thread, so `mutex_` guards the state. Nothing is sent or completed
/// under it.
class RemoteStream final : public StreamSource, public std::enable_shared_from_this<RemoteStream> {
 public:
  RemoteStream(RefTarget producer, const FunctionInfo& function, Decoder decode)
      : agent_(producer.handle->agent()),
        context_(scope_for(agent_).context),
        worker_(producer.handle->claim().ref.owner),
        method_(pull_method(function)),
        decode_(decode),
        pull_(pull(producer)),
        producer_(std::move(producer)) {}

  FuturePtr next(const Sink* /*sink*/) override {
    std::unique_lock lock(mutex_);
    if (waiting_) {
      throw_still_waiting();
    }
    if (last_) {
      return last_;
    }
    auto next = std::make_shared<FutureState>(agent_);
    if (!batch_.empty()) {
      deliver(next, lock);
      return next;
    }
    next->set_canceller([weak = weak_from_this()] {
      const auto self = weak.lock();
      return self && self->end(dropped_error(), /*only_if_waiting=*/true);
    });
    next->set_awaited(pull_);
    waiting_ = next;
    const FuturePtr reply = pull_;
    lock.unlock();
    reply->on_done([self = shared_from_this(), &reply = *reply] { self->on_reply(reply); });
    return next;
  }

  void close() override { end(dropped_error(), /*only_if_waiting=*/false); }

 private:
  /// Each pull is made as the call that started the stream was, whichever thread makes it.
  FuturePtr pull(const RefTarget& producer) const try {
    CallScope scope;
    scope.agent = agent_;
    scope.context = context_;
    const ScopeGuard guard(std::move(scope));
    const c10::InferenceMode inference(in_inference_mode_);
    const c10::AutoGradMode gradients(records_gradients_);
    return begin_method_call(producer, method_, CallStyle::Barrier).send(&decode_value<Batch>);
  } catch (...) {
    auto failed = std::make_shared<FutureState>(agent_);
    failed->set_error(std::current_exception());
    return failed;
  }

  void on_reply(FutureState& reply) try {
    ReceivedBatch batch(reply, method_, worker_);
    if (batch.empty()) {
      Reader::fail("a stream's batch is empty");
    }
    std::unique_lock lock(mutex_);
    RefTarget producer = producer_;
    lock.unlock();
    const bool is_last = is_end_of_stream(batch.back());
    FuturePtr following = is_last || !producer.handle ? nullptr : pull(producer);

    lock.lock();
    if (last_) {
      lock.unlock();
      static_cast<void>(following && following->cancel());
      return;
    }
    std::swap(pull_, following);
    if (is_last) {
      producer_ = {};  // The copy above lets go of it, without the lock.
    }
    batch_ = std::move(batch);
    deliver(std::exchange(waiting_, nullptr), lock);
  } catch (...) {
    end(std::current_exception(), /*only_if_waiting=*/true);
  }

  /// Releases the lock.
  void deliver(const FuturePtr& next, std::unique_lock<std::mutex>& lock) {
    EncodedValue value = batch_.take(decode_, in_inference_mode_);
    if (batch_.empty() && !pull_) {
      last_ = next;
    }
    lock.unlock();
    next->set_encoded(std::move(value));
  }

  /// Fails the value that is awaited, and all later ones. Returns whether it has.
  bool end(std::exception_ptr error, bool only_if_waiting) {
    std::unique_lock lock(mutex_);
    if (last_ || (only_if_waiting && !waiting_)) {
      return false;
    }
    const FuturePtr last = last_ =
        waiting_ ? std::exchange(waiting_, nullptr) : std::make_shared<FutureState>(agent_);
    const FuturePtr unwanted = std::move(pull_);
    const RefTarget producer = std::exchange(producer_, {});
    const ReceivedBatch unread = std::exchange(batch_, {});
    lock.unlock();
    static_cast<void>(unwanted && unwanted->cancel());
    return last->set_error(std::move(error));
  }

  const std::shared_ptr<Runtime> agent_;
  const uint64_t context_;
  const bool in_inference_mode_ = c10::InferenceMode::is_enabled();
  const bool records_gradients_ = c10::GradMode::is_enabled();
  const Rank worker_;
  const FunctionInfo& method_;
  const Decoder decode_;

  std::mutex mutex_;
  ReceivedBatch batch_;
  /// These two are empty once the batch is the last.
  FuturePtr pull_;
  RefTarget producer_;
  FuturePtr waiting_;
  /// The future of the end or of the error, once the reader has come to it.
  FuturePtr last_;
};

}  // namespace

StreamHandle open_stream(RefTarget producer, const FunctionInfo& function, Decoder decode) {
  return StreamHandle(std::make_shared<RemoteStream>(std::move(producer), function, decode));
}

}  // namespace tensorcall::detail
