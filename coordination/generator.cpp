#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/base/error.h>
#include <tensorcall/coordination/generator.h>

namespace tensorcall::detail {
namespace {

/// The destructors of a closed stream may have calls to make, which its cancellation would refuse.
/// Whoever runs the code puts this thread's scope back afterwards.
void leave_cancelled_call() {
  current_scope().cancellation.reset();
}

}  // namespace

StreamSource::~StreamSource() {
  if (Runtime* agent = NoUserCode::agent(); agent != nullptr && !kept_.empty()) {
    run_on_pool(*agent, [kept = std::move(kept_)] {});
  }
}

void StreamSource::throw_still_waiting() {
  throw UsageError("a stream gives one value at a time, and the one before has not come yet");
}

std::exception_ptr StreamSource::dropped_error() {
  return std::make_exception_ptr(CancelledError("the stream was dropped or cancelled"));
}

StreamHandle& StreamHandle::operator=(StreamHandle&& other) noexcept {
  if (this != &other) {
    const StreamHandle earlier(std::move(*this));
    source_ = std::move(other.source_);
    fork_guard_ = other.fork_guard_;
  }
  return *this;
}

StreamHandle::~StreamHandle() {
  if (fork_guard_.inherited()) {
    std::construct_at(&source_);  // The stream is the parent's to end.
  } else if (source_) {
    source_->close();
  }
}

StreamSource& StreamHandle::source() const {
  if (!source_) {
    throw_empty_handle("Stream");
  }
  fork_guard_.check("Stream");
  return *source_;
}

std::shared_ptr<StreamSource> StreamHandle::release() && {
  source();
  return std::move(source_);
}

FuturePtr Generator::next(const Sink* sink) {
  std::unique_lock lock(mutex_);
  if (self_) {
    throw_still_waiting();
  }
  if (has_ended_) {
    if (!next_) {
      next_ = std::make_shared<FutureState>();
      next_->set_error(dropped_error());
    }
    return next_;
  }
  FuturePtr next = next_ = std::make_shared<FutureState>(agent_);
  next->note_turn();
  self_ = shared_from_this();
  lock.unlock();
  sink_ = sink;
  in_own_state(&Generator::resume);
  return next;
}

void Generator::pause(Value value, std::exception_ptr error, bool is_last) {
  save_state();
  std::unique_lock lock(mutex_);
  const auto self = std::move(self_);
  const FuturePtr next = is_last ? next_ : std::move(next_);
  const bool was_closed = is_closed_;
  has_ended_ = is_last || was_closed;
  woken_.reset();
  const FuturePtr awaited = std::move(owned_);
  lock.unlock();
  if (was_closed) {
    leave_cancelled_call();
  }
  if (is_last || was_closed) {
    destroy();
  }
  if (was_closed) {
    next->set_error(dropped_error());
  } else if (error) {
    next->set_error(std::move(error));
  } else {
    next->set_value(std::move(value));
  }
}

void Generator::await(const FuturePtr& future, bool owns) {
  const auto woken = std::make_shared<FutureState>(future->agent());
  woken->set_awaited(future);
  future->notify(woken);
  FuturePtr earlier = owns ? future : nullptr;
  std::unique_lock lock(mutex_);
  woken_ = woken;
  std::swap(owned_, earlier);
  const bool was_closed = is_closed_;
  FuturePtr next = next_;
  lock.unlock();
  if (was_closed) {
    close();
  }
  Task go_on = [this] {
    if (const std::scoped_lock held(mutex_); is_closed_) {
      leave_cancelled_call();
    }
    resume();
  };
  woken->continue_with({.task = std::move(go_on),
                        .outcome = std::move(next),
                        .state = ThreadState(ThreadState::Streams::Included)});
}

void Generator::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  if (!self_) {
    if (!std::exchange(has_ended_, true)) {
      lock.unlock();
      in_own_state(&Generator::destroy);
    }
    return;
  }
  const FuturePtr owned = owned_;
  const FuturePtr woken = woken_;
  lock.unlock();
  if (owned) {
    owned->cancel();
  }
  if (woken) {
    woken->set_value({});
  }
}

void Generator::save_state() {
  const CallScope& scope = current_scope();
  agent_ = scope.agent;
  context_ = scope.context;
  state_ = ThreadState(ThreadState::Streams::Included);
}

void Generator::in_own_state(void (Generator::*step)()) {
  const ThreadState outer(ThreadState::Streams::Included);
  CallScope scope = agent_ ? scope_for(agent_) : current_scope();
  scope.context = context_;
  const ScopeGuard guard(std::move(scope));
  state_.install();
  (this->*step)();
  outer.install();
}

}  // namespace tensorcall::detail
