#include <algorithm>
#include <optional>

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

FutureState::FutureState(std::shared_ptr<Runtime> agent) : agent_(std::move(agent)) {}

FutureState::~FutureState() {
  if (fork_guard_.inherited()) {
    // Destroying these would wait for the parent's waiters, and end the parent's requests.
    std::construct_at(&completed_);
    std::construct_at(&callbacks_);
    std::construct_at(&canceller_);
  } else if (Runtime* agent = NoUserCode::agent();
             agent != nullptr && (value_.object || error_ || !callbacks_.empty())) {
    run_on_pool(*agent, [value = std::move(value_), error = std::move(error_),
                         tasks = std::move(callbacks_)] {});
  }
}

void FutureState::set_call(uint64_t call) {
  call_ = call;
  set_first_awaited(Reply{agent_.get(), call});
}

void FutureState::add_waiter(const CallScope& scope) {
  if (!is_promised_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (!done() && (waiters_.empty() || waiters_.back() != scope.cancellation)) {
    // Calls that poll a promise must not make the list grow for ever. Those that gave up are
    // dropped, and one null entry stands for all that ended in time.
    if (waiters_.size() == waiters_.capacity()) {
      std::erase_if(waiters_, [](const auto& call) { return call && call->caller_gave_up(); });
      if (std::erase_if(waiters_, [](const auto& call) { return call.use_count() <= 1; }) != 0) {
        waiters_.emplace_back();
      }
      waiters_.reserve(2 * waiters_.size());
    }
    waiters_.push_back(scope.cancellation);
  }
}

template <class Store>
bool FutureState::complete(Store store) {
  fork_guard_.exit_if_inherited();  // Only a child that returns from a continuation comes here.
  std::unique_lock lock(mutex_);
  if (done()) {
    return false;
  }
  store();
  mark_finished();
  waiters_.clear();
  done_.store(true, std::memory_order_release);
  auto callbacks = std::move(callbacks_);
  const auto watchers = std::move(watchers_);
  lock.unlock();
  completed_.notify_all();
  for (const auto& weak : watchers) {
    if (const FuturePtr watcher = weak.lock()) {
      watcher->set_value({});
    }
  }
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
  return canceller_ ? !done() && canceller_() : call_ != 0 && agent_->cancel_call(call_);
}

bool FutureState::wait_until(Deadline deadline, bool is_needed) {
  if (done()) {
    return true;
  }
  is_needed = is_needed || deadline == kNoDeadline;
  if (is_needed) {
    block_this_thread();
  }
  if (is_promised_) {
    add_waiter(current_scope());
  }
  const Waiting waiting({this, is_needed});
  if (agent_ && agent_->caller_spinner().spin_until([this] { return done(); }, deadline)) {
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
  std::optional<c10::InferenceMode> mode;
  if (c10::InferenceMode::is_enabled() != reply->in_inference_mode) {
    mode.emplace(reply->in_inference_mode);
  }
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

void FutureState::notify(const FuturePtr& watcher) {
  add_waiter(current_scope());
  if (const std::scoped_lock lock(mutex_); !done()) {
    if (watchers_.size() == watchers_.capacity()) {
      std::erase_if(watchers_, [](const auto& weak) { return weak.expired(); });
      watchers_.reserve(2 * watchers_.size());
    }
    watchers_.push_back(watcher);
    return;
  }
  watcher->set_value({});
}

void FutureState::continue_with(Continuation continuation) {
  auto& [task, outcome, scope, state] = continuation;
  if (!scope.agent) {
    scope.agent = agent_;
  }
  add_waiter(scope);
  if (outcome) {
    outcome->set_awaited(weak_from_this());
  }
  Task run = [task = std::move(task), outcome = outcome, state = std::move(state),
              fence = Fence::everywhere()]() mutable {
    const auto restore = c10::make_scope_exit([outer = ThreadState()] { outer.install(); });
    const Working working(outcome.get());
    state.install();
    fence.wait();
    task();
  };
  on_done([run = std::move(run), outcome = std::move(outcome), scope = std::move(scope)]() mutable {
    if (const std::shared_ptr<Turns> object = scope.object) {
      object->continue_in_turn(std::move(scope), std::move(outcome), std::move(run));
      return;
    }
    const std::shared_ptr<Runtime> agent = scope.agent;
    const TaskOrigin origin{scope.caller, TaskKind::Awaited};
    Task scoped = [scope = std::move(scope), run = std::move(run)]() mutable {
      const ScopeGuard guard(std::move(scope));
      run();
    };
    if (agent) {
      agent->pool().submit(std::move(scoped), origin);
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
  // One count stands for this loop, so that the futures which have succeeded need none.
  const std::shared_ptr<Countdown> countdown(new Countdown{all, 1});
  const CallScope& scope = current_scope();
  WaitNode::Nodes awaited;
  for (const FuturePtr& state : states) {
    if (state->done() && !state->error()) {
      continue;
    }
    ++countdown->remaining;
    awaited.emplace_back(state);
    state->add_waiter(scope);
    state->on_done([countdown, state, fails_with_the_first] {
      if (auto error = state->error(); error && fails_with_the_first) {
        countdown->all->set_error(std::move(error));
      } else if (--countdown->remaining == 0) {
        countdown->all->set_value({});
      }
    });
  }
  all->set_awaited(std::move(awaited));
  if (--countdown->remaining == 0) {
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

std::optional<size_t> first_done(const std::vector<FuturePtr>& states, Deadline deadline) {
  if (states.empty()) {
    throw UsageError("wait_any was given no future");
  }
  const auto find = [&] { return std::ranges::find_if(states, &FutureState::done); };
  if (find() == states.end() && Clock::now() < deadline) {
    const auto with_agent = std::ranges::find_if(
        states, [](const FuturePtr& state) { return state->agent() != nullptr; });
    const auto any = std::make_shared<FutureState>(
        with_agent == states.end() ? nullptr : (*with_agent)->agent());
    any->set_awaited(WaitNode::Nodes(states.begin(), states.end()));
    for (const FuturePtr& state : states) {
      state->notify(any);
    }
    // A wait with no deadline would count as needing all of them, and so show false deadlocks.
    while (!any->wait_until(std::min(deadline, Clock::now() + std::chrono::hours(1))) &&
           Clock::now() < deadline) {
    }
  }
  const auto first = find();
  return first == states.end() ? std::nullopt : std::optional<size_t>(first - states.begin());
}

void wait_as_part_of_call(const FuturePtr& future) {
  if (future->done()) {
    return;
  }
  if (const auto& call = current_scope().cancellation) {
    call->pass_on_to(future);
  }
  try {
    future->wait_until(kNoDeadline);
  } catch (...) {
    future->cancel();
    throw;
  }
}

void forward(const FuturePtr& source, const FuturePtr& target) {
  source->add_waiter(current_scope());
  target->set_awaited(source);
  Task pass_on = [source, target] {
    try {
      target->set_value(source->value());
    } catch (...) {
      target->set_error(std::current_exception());
    }
  };
  // Where it can, this stays on the completing thread, and so within the turn that made the value.
  source->on_done([pass_on = std::move(pass_on)]() mutable {
    Runtime* const receiving = NoUserCode::agent();
    receiving != nullptr ? run_on_pool(*receiving, std::move(pass_on)) : pass_on();
  });
}

PromiseState::~PromiseState() {
  if (!future_->done() && !future_->fork_guard().inherited()) {
    future_->set_error(std::make_exception_ptr(
        CancelledError("the promise was destroyed before it was completed")));
  }
}

const FuturePtr& PromiseState::hand_out_future() const {
  future_->fork_guard().check("Promise");
  future_->is_promised_ = true;
  future_->add_waiter(current_scope());
  return future_;
}

bool PromiseState::is_abandoned() const {
  future_->fork_guard().check("Promise");
  const std::scoped_lock lock(future_->mutex_);
  const auto has_gone = [](const auto& call) { return call && call->caller_gave_up(); };
  return !future_->waiters_.empty() &&
         (future_.use_count() == 1 || std::ranges::all_of(future_->waiters_, has_gone));
}

bool PromiseState::set_value(Value value) {
  const bool is_awaited = !is_abandoned();
  if (!FuturePtr(future_)->set_value(std::move(value))) {
    throw UsageError("the promise has already been completed");
  }
  return is_awaited;
}

bool PromiseState::set_error(std::exception_ptr error) {
  if (!error) {
    throw UsageError("a promise cannot fail with a null exception_ptr");
  }
  const bool is_awaited = !is_abandoned();
  if (!FuturePtr(future_)->set_error(std::move(error))) {
    throw UsageError("the promise has already been completed");
  }
  return is_awaited;
}

void throw_empty_handle(const char* type) {
  throw UsageError(std::string("this ") + type + " is empty: default-constructed or moved from");
}

}  // namespace tensorcall::detail
