// The calling side of a queue. queue_state.h has the protocol.

#include <atomic>

#include <c10/core/InferenceMode.h>

#include <tensorcall/agent/calls/client.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/queue.h>
#include <tensorcall/coordination/queue_state.h>
#include <tensorcall/rref/references.h>

namespace tensorcall {
namespace detail {
namespace {

/// After its timeout, a push waits this long for the owner to say whether it has stored the item.
constexpr std::chrono::seconds kPatienceWithOwner{5};

/// The error of a push that the owner has not answered ends in this. As text, it also reaches the
/// caller of a handler that lets the error escape.
constexpr std::string_view kMayBeStored = "; the item may have been stored";

template <class E>
E unanswered(const E& error) {
  return E(error.what() + std::string(kMayBeStored), error.worker());
}

std::exception_ptr error_of_push(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const TimeoutError& thrown) {
    return std::make_exception_ptr(unanswered(thrown));
  } catch (const PeerLostError& thrown) {
    return std::make_exception_ptr(unanswered(thrown));
  } catch (const CancelledError& thrown) {
    return std::make_exception_ptr(unanswered(thrown));
  } catch (...) {
    return error;
  }
}

const std::shared_ptr<Runtime>& agent_of(const RefTarget& queue) {
  if (!queue.handle) {
    throw_empty_handle("Queue");
  }
  queue.handle->agent()->fork_guard().check("Queue");
  return queue.handle->agent();
}

template <auto Method, class... Args>
FuturePtr call_queue(const RefTarget& queue, CallStyle style, Args&&... arguments) {
  agent_of(queue);
  return start_method_call<SignatureFor<Method>>(queue, QueueState::method<Method>(), style,
                                                 result_decoder<Method>(),
                                                 std::forward<Args>(arguments)...);
}

Item item_for(const RefTarget& queue, ItemWriter write) {
  return {make_bundle(write, 0, agent_of(queue)->coordinator().messenger().limits())};
}

constinit std::atomic<uint64_t> tickets_given = 0;

/// One push or pop. It is settled with the owner at most once, by whichever comes first of its
/// reply, its deadline and its cancellation. Any thread may call any method.
class QueueCall {
 public:
  enum class Cause : uint8_t { None, Reply, Deadline, Cancellation };

  QueueCall(const RefTarget& queue, const FunctionInfo& operation)
      : agent(agent_of(queue)),
        timeout(queue.timeout.value_or(agent->rpc_timeout())),
        deadline(deadline_after(timeout)),
        owner(queue.handle->claim().ref.owner),
        operation_(operation),
        queue_(queue.handle) {}
  QueueCall(const QueueCall&) = delete;
  QueueCall& operator=(const QueueCall&) = delete;
  ~QueueCall() { agent->timers().cancel(timer_); }

  /// `give_up` must not keep this alive. Call it once the request has been sent, so that its
  /// withdrawal follows it.
  void arm(FutureState& outcome, const std::shared_ptr<QueueCall>& self,
           std::function<bool(QueueCall&, Cause)> give_up) {
    timer_ = agent->timers().schedule(deadline, [weak = std::weak_ptr(self), give_up] {
      if (const auto call = weak.lock()) {
        const NoUserCode timing(*call->agent);
        give_up(*call, Cause::Deadline);
      }
    });
    outcome.set_canceller(
        [self, give_up = std::move(give_up)] { return give_up(*self, Cause::Cancellation); });
  }

  /// Returns the queue to the first who asks, and null to the others.
  RefHandlePtr claim(Cause by) {
    Cause none = Cause::None;
    return cause_.compare_exchange_strong(none, by) ? std::move(queue_) : nullptr;
  }
  Cause cause() const { return cause_; }

  void settle(RefHandlePtr queue, bool is_taken) const try {
    const ScopeGuard outside_any_call(CallScope{});
    call_queue<&QueueState::settle>({std::move(queue), Duration::zero()}, CallStyle::Barrier,
                                    ticket, is_taken);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the owner will find this worker gone.
  }

  /// Tells the owner that the call is given up. Returns false if it has been settled already.
  bool withdraw(Cause cause) {
    RefHandlePtr queue = claim(cause);
    if (!queue) {
      return false;
    }
    settle(std::move(queue), /*is_taken=*/false);
    return true;
  }

  const std::string& owner_name() const { return agent->coordinator().members().name(owner); }

  std::exception_ptr error_from_giving_up(const std::string& consequence) const {
    Failure failure = cause() == Cause::Deadline
                          ? timeout_after(timeout)
                          : Failure{ErrorKind::Cancelled, "it was cancelled"};
    failure.message += "; " + consequence;
    return failure.to_exception(operation_.name, owner_name());
  }

  std::exception_ptr error_from_closing(const std::string& consequence) const {
    return std::make_exception_ptr(QueueClosedError(
        operation_.name + " on " + owner_name() + " failed: the queue is closed" + consequence,
        owner_name()));
  }

  const std::shared_ptr<Runtime> agent;
  const Duration timeout;
  const Deadline deadline;
  const Rank owner;
  const uint64_t ticket = ++tickets_given;

 private:
  const FunctionInfo& operation_;
  std::atomic<Cause> cause_ = Cause::None;
  RefHandlePtr queue_;
  Timers::Id timer_ = {};
};

void conclude_push(QueueCall& push, FutureState& reply, FutureState& outcome) try {
  push.claim(QueueCall::Cause::Reply);
  switch (reply.value().as<QueueState::Pushed>()) {
    case QueueState::Pushed::Stored:
      outcome.set_value({});
      return;
    case QueueState::Pushed::Closed:
      outcome.set_error(push.error_from_closing("; the item was not stored"));
      return;
    default:
      outcome.set_error(push.error_from_giving_up("the item was not stored"));
  }
} catch (...) {
  outcome.set_error(error_of_push(std::current_exception()));
}

/// A pop is settled before its future is done. So the consumer's next pop finds an item that this
/// one has given back.
void conclude_pop(QueueCall& pop, FutureState& reply, const FuturePtr& outcome, Decoder decode,
                  bool in_inference_mode) {
  RefHandlePtr queue = pop.claim(QueueCall::Cause::Reply);
  if (!queue) {
    return;
  }
  ReceivedBatch batch;
  std::exception_ptr error;
  try {
    batch = ReceivedBatch(reply, QueueState::method<&QueueState::pop>(), pop.owner);
  } catch (...) {
    error = std::current_exception();
  }
  pop.settle(std::move(queue), /*is_taken=*/outcome && !batch.empty());
  if (outcome && batch.empty()) {
    outcome->set_error(error ? error : pop.error_from_closing(" and empty"));
  } else if (outcome) {
    outcome->set_encoded(batch.take(decode, in_inference_mode));
  }
}

}  // namespace

RefHandlePtr make_queue(Runtime& agent, int64_t capacity) {
  if (capacity < 1) {
    throw UsageError("a queue's capacity must be 1 or more, not " + std::to_string(capacity));
  }
  agent.check_running();
  return agent.references().own(QueueState::make(agent, static_cast<size_t>(capacity)));
}

RefTarget for_blocking_call(RefTarget queue) {
  const CallScope& scope = current_scope();
  if (!queue.timeout && scope.agent == agent_of(queue) && scope.deadline != kNoDeadline) {
    queue.timeout = time_until(scope.deadline);
  }
  return queue;
}

FuturePtr push_to_queue(const RefTarget& queue, ItemWriter write) {
  const auto push = std::make_shared<QueueCall>(queue, QueueState::method<&QueueState::push>());
  Call request = begin_method_call({queue.handle, push->timeout},
                                   QueueState::method<&QueueState::push>(), CallStyle::Async);
  request.set_grace(kPatienceWithOwner);
  SignatureFor<&QueueState::push>::write_arguments(request.arguments(), push->ticket,
                                                   item_for(queue, write));
  const FuturePtr reply =
      std::move(request).send(result_decoder<&QueueState::push>(), queue.handle);
  auto outcome = std::make_shared<FutureState>(push->agent);
  outcome->set_awaited(reply);
  push->arm(*outcome, push, &QueueCall::withdraw);
  reply->on_done([push, &reply = *reply, outcome] { conclude_push(*push, reply, *outcome); });
  return outcome;
}

FuturePtr pop_from_queue(const RefTarget& queue, Decoder decode) {
  auto pop = std::make_shared<QueueCall>(queue, QueueState::method<&QueueState::pop>());
  // The pushes that fill this worker's window may be waiting for this pop.
  const FuturePtr reply = call_queue<&QueueState::pop>({queue.handle, Duration::zero()},
                                                       CallStyle::Barrier, pop->ticket);
  auto outcome = std::make_shared<FutureState>(pop->agent);
  outcome->set_awaited(reply);
  const std::weak_ptr<FutureState> weak = outcome;
  const auto give_up = [weak](QueueCall& call, QueueCall::Cause cause) {
    if (!call.withdraw(cause)) {
      return false;
    }
    if (const FuturePtr awaited = weak.lock()) {
      awaited->set_error(call.error_from_giving_up("no item was taken"));
    }
    return true;
  };
  // Only the future holds this, so dropping the future cancels the pop.
  const std::shared_ptr<QueueCall> held(pop.get(), [kept = pop, give_up](QueueCall* call) mutable {
    give_up(*call, QueueCall::Cause::Cancellation);
    kept.reset();
  });
  pop->arm(*outcome, held, give_up);
  reply->on_done([pop, &reply = *reply, weak, decode, mode = c10::InferenceMode::is_enabled()] {
    conclude_pop(*pop, reply, weak.lock(), decode, mode);
  });
  return outcome;
}

FuturePtr put_back_in_queue(const RefTarget& queue, ItemWriter write) {
  return call_queue<&QueueState::put_back>(queue, CallStyle::Barrier, item_for(queue, write));
}

FuturePtr finish_queue_call(FuturePtr call) {
  try {
    wait_as_part_of_call(call);
  } catch (const CancelledError& error) {
    if (!call->done()) {
      throw unanswered(error);
    }
  }
  return call;
}

size_t size_of_queue(const RefTarget& queue) {
  return take_result<uint64_t>(call_queue<&QueueState::size>(queue, CallStyle::Barrier));
}

void close_queue(const RefTarget& queue) {
  call_queue<&QueueState::close>(queue, CallStyle::Barrier)->value();
}

}  // namespace detail

bool may_have_been_stored(const std::exception& error) {
  return std::string_view(error.what()).ends_with(detail::kMayBeStored);
}

}  // namespace tensorcall
