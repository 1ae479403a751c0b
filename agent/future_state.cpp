#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/caller.h>
#include <tensorcall/agent/future_state.h>
#include <tensorcall/agent/waiting.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

FutureState::FutureState(std::shared_ptr<AgentCore> agent) : agent_(std::move(agent)) {}

FutureState::~FutureState() = default;

template <class Store>
bool FutureState::complete(Store store) {
  std::unique_lock lock(mutex_);
  if (done()) {
    return false;
  }
  store();
  done_.store(true, std::memory_order_release);
  auto callbacks = std::move(callbacks_);
  lock.unlock();
  completed_.notify_all();
  for (Task& callback : callbacks) {
    run_unwound(std::move(callback));
  }
  return true;
}

bool FutureState::set_value(Value value) {
  Fence fence = fence_after(value);
  return complete([&] {
    value_ = std::move(value);
    fence_ = std::move(fence);
  });
}

bool FutureState::set_encoded(EncodedValue reply) {
  return complete([&] { encoded_ = std::make_unique<EncodedValue>(std::move(reply)); });
}

bool FutureState::set_error(std::exception_ptr error) {
  return complete([&] { error_ = std::move(error); });
}

bool FutureState::cancel() {
  return call_ != 0 && agent_->service<Caller>().cancel(call_);
}

bool FutureState::wait_until(Deadline deadline) {
  if (done()) {
    return true;
  }
  const Waiting waiting;
  if (agent_ && agent_->spin_until([this] { return done(); })) {
    return true;
  }
  const std::stop_token& interrupter = wait_interrupter();
  const std::stop_callback on_stop(interrupter, [this] {
    const std::scoped_lock lock(mutex_);
    completed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  while (!done() && !interrupter.stop_requested() && Clock::now() < deadline) {
    sleep_on(completed_, lock, deadline);
  }
  if (!done() && interrupter.stop_requested()) {
    throw CancelledError("a handler's wait was cancelled, because its worker is stopping");
  }
  return done();
}

const Value& FutureState::value() {
  wait_until(kNoDeadline);
  if (error_) {
    std::rethrow_exception(error_);
  }
  const std::scoped_lock lock(decoding_);
  if (encoded_) {
    decode();
  }
  if (decoding_error_) {
    std::rethrow_exception(decoding_error_);
  }
  fence_.wait();
  return value_;
}

void FutureState::decode() {
  const auto reply = std::move(encoded_);
  try {
    value_ = reply->decode(reply->in);
    fence_ = reply->in.fence_after_reading();
  } catch (...) {
    const Failure failure{
        ErrorKind::Protocol,
        "cannot read the reply: " + Failure::thrown(std::current_exception()).message};
    decoding_error_ = failure.to_exception(*reply->operation, *reply->worker);
  }
}

void FutureState::on_done(Task callback) {
  if (const std::scoped_lock lock(mutex_); !done()) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  run_unwound(std::move(callback));
}

void FutureState::continue_with(CallScope scope, Task continuation) {
  if (!scope.agent) {
    scope.agent = agent_;
  }
  if (Fence fence = Fence::everywhere()) {
    continuation = [fence = std::move(fence), continuation = std::move(continuation)]() mutable {
      fence.wait();
      continuation();
    };
  }
  on_done([scope = std::move(scope), continuation = std::move(continuation)]() mutable {
    const std::shared_ptr<AgentCore> agent = scope.agent;
    Task scoped = [scope = std::move(scope), continuation = std::move(continuation)]() mutable {
      const ScopeGuard guard(std::move(scope));
      continuation();
    };
    if (agent) {
      agent->pool().submit(std::move(scoped));
    } else {
      scoped();
    }
  });
}

namespace {

FuturePtr count_down(const std::vector<FuturePtr>& states, bool fails_with_the_first) {
  struct Countdown {
    FuturePtr all;
    std::atomic<size_t> remaining;
  };
  auto all = std::make_shared<FutureState>(states.empty() ? nullptr : states.back()->agent());
  const std::shared_ptr<Countdown> countdown(new Countdown{all, states.size()});
  for (const FuturePtr& state : states) {
    state->on_done([countdown, state, fails_with_the_first] {
      if (auto error = state->error(); error && fails_with_the_first) {
        countdown->all->set_error(std::move(error));
      } else if (--countdown->remaining == 0) {
        countdown->all->set_value({});
      }
    });
  }
  if (states.empty()) {
    all->set_value({});
  }
  return all;
}

}  // namespace

FuturePtr when_all(const std::vector<FuturePtr>& states) {
  return count_down(states, true);
}

FuturePtr when_all_end(const std::vector<FuturePtr>& states) {
  return count_down(states, false);
}

void forward(const FuturePtr& source, FuturePtr target) {
  source->continue_with(current_scope(), [source, target = std::move(target)] {
    try {
      target->set_value(source->value());
    } catch (...) {
      target->set_error(std::current_exception());
    }
  });
}

PromiseState::~PromiseState() {
  if (!future_->done()) {
    future_->set_error(std::make_exception_ptr(
        CancelledError("the promise was destroyed before it was completed")));
  }
}

void PromiseState::set_value(Value value) {
  if (!FuturePtr(future_)->set_value(std::move(value))) {
    throw UsageError("the promise has already been completed");
  }
}

void PromiseState::set_error(std::exception_ptr error) {
  if (!error) {
    throw UsageError("a promise cannot fail with a null exception_ptr");
  }
  if (!FuturePtr(future_)->set_error(std::move(error))) {
    throw UsageError("the promise has already been completed");
  }
}

void throw_empty_handle(const char* type) {
  throw UsageError(std::string("this ") + type + " is empty: default-constructed or moved from");
}

}  // namespace tensorcall::detail
