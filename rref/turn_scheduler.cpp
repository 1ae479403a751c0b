#include <algorithm>
#include <pthread.h>
#include <utility>

#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/rref/turn_scheduler.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::milliseconds kDeadlockCheckInterval{400};

bool is_open(const FuturePtr& gate) {
  return !gate || gate->done();
}

// A forked child never uses its parent's objects, but may make its own.
[[maybe_unused]] const int turns_fork_handler =
    ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&turns_mutex); });

}  // namespace

constinit std::mutex turns_mutex;

TurnScheduler::TurnScheduler(const ObjectHost& host, uint32_t identity,
                             std::weak_ptr<WaitNode> creation)
    : host_(host), identity_(identity), creation_(std::move(creation)) {}

void TurnScheduler::open() {
  Lock lock(turns_mutex);
  is_open_ = true;
  const bool has_requests = !queue_.empty();
  lock.unlock();
  if (has_requests) {
    run_unwound([self = shared_from_this()] { self->admit_next(); });
  }
}

void TurnScheduler::enter(TurnRequest request) {
  Lock lock(turns_mutex);
  if (stack_.empty() && queue_.empty() && is_open_ && may_start(request)) {
    admit(std::move(request), lock);
    return;
  }
  const FuturePtr gate = request.gate;
  const std::shared_ptr<WaitNode> waiter = std::move(request.waiter);
  const TurnQueue::Place place = queue_.add(std::move(request));
  if (waiter) {
    waiter->set_awaited(WaitNode::Turn{weak_from_this(), place});
  }
  lock.unlock();
  if (gate) {
    gate->on_done([self = shared_from_this()] { self->admit_next(); });
  }
  admit_next();
}

void TurnScheduler::admit_next() {
  Lock lock(turns_mutex);
  if (queue_.empty() || !is_open_) {
    return;
  }
  if (const auto place = next_request()) {
    admit(queue_.take(*place), lock);
  } else if (const auto blocker = top_blocker()) {
    schedule_deadlock_check(blocker->wait);
  }
}

void TurnScheduler::admit(TurnRequest request, Lock& lock) {
  const uint64_t token = construction_token() | ++turns_given_;
  Frame& frame = stack_.emplace_back(Frame{
      token, request.first_turn != 0 ? request.first_turn : token, request.name, !stack_.empty()});
  Turn turn(shared_from_this(), frame, extend(std::move(request.chain), frame));
  lock.unlock();
  request.admit(std::move(turn));
}

bool TurnScheduler::may_start(const TurnRequest& request) {
  const Rank caller = request.line;
  if (!is_open(request.gate)) {
    return false;
  }
  if (caller == TurnRequest::kContinuations || host_.server.replies_fit(caller)) {
    return true;
  }
  if (held_lines_.contains(caller)) {
    return false;
  }
  const bool is_held =
      host_.server.hold_until_replies_fit(caller, [self = shared_from_this(), caller] {
        Lock lock(turns_mutex);
        self->held_lines_.erase(caller);
        lock.unlock();
        self->admit_next();
      });
  if (is_held) {
    held_lines_.insert(caller);
  }
  return !is_held;
}

std::optional<TurnQueue::Place> TurnScheduler::next_request() {
  if (stack_.empty()) {
    return queue_.next_in_rotation(
        [this](const TurnRequest& request) { return may_start(request); });
  }
  const auto needed =
      stack_.back().waiter != nullptr ? first_needed_by(stack_.back()) : std::nullopt;
  return needed && is_open(queue_.find(*needed)->gate) ? needed : std::nullopt;
}

std::optional<TurnQueue::Place> TurnScheduler::first_needed_by(const Frame& top) const {
  std::optional<TurnQueue::Place> first;
  const auto consider = [&](std::optional<TurnQueue::Place> place) {
    first = place && (!first || *place < *first) ? place : first;
  };
  consider(queue_.first_caused_by(top.token));
  consider(queue_.first_caused_by(top.first_turn));
  for (const uint64_t token : top.waiter->tokens_inside()) {
    consider(queue_.first_caused_by(token));
  }
  if (top.needs == Needs::AnyContinuation) {
    consider(queue_.first_continuation());
  } else if (top.needs == Needs::OwnContinuations) {
    consider(queue_.first_continuation_of(top.first_turn));
  }
  return first;
}

// Dropping the tokens of turns that are over keeps an endless exchange of calls from growing it.
CallChain TurnScheduler::extend(CallChain chain, const Frame& frame) const {
  const auto is_over = [this](uint64_t old) {
    return old >> 32U == identity_ && std::ranges::none_of(stack_, [old](const Frame& open) {
             return open.token == old || open.first_turn == old;
           });
  };
  std::erase_if(chain, is_over);
  if (chain.size() >= kMaxCallChain) {
    chain.erase(chain.begin());
  }
  chain.push_back(frame.token);
  return chain;
}

void TurnScheduler::leave() {
  {
    const std::scoped_lock lock(turns_mutex);
    stack_.pop_back();
    // The turn below comes before further requests, which could otherwise starve it.
    if (!stack_.empty() && stack_.back().waiter != nullptr) {
      stack_.back().waiter->resume_if_possible();
    }
    if (queue_.empty()) {
      return;
    }
  }
  run_unwound([self = shared_from_this()] { self->admit_next(); });
}

std::optional<TurnScheduler::Blocker> TurnScheduler::top_blocker() const {
  const Waiter* waiter = stack_.empty() ? nullptr : stack_.back().waiter;
  if (waiter == nullptr || !waiter->needs_awaited) {
    return std::nullopt;
  }
  return Blocker{stack_.back().token, waiter->wait_number, stack_.back().name, waiter->awaited};
}

void TurnScheduler::schedule_deadlock_check(uint64_t wait) {
  if (!std::exchange(deadlock_check_scheduled_, true)) {
    host_.runtime.timers().schedule(Clock::now() + kDeadlockCheckInterval,
                                    [weak = weak_from_this(), &agent = host_.runtime, wait] {
                                      const NoUserCode timing(agent);
                                      if (const auto self = weak.lock()) {
                                        self->check_for_deadlock(wait);
                                      }
                                    });
  }
}

void TurnScheduler::check_for_deadlock(uint64_t wait) {
  Lock lock(turns_mutex);
  deadlock_check_scheduled_ = false;
  if (const auto blocker = queue_.empty() ? std::nullopt : top_blocker()) {
    schedule_deadlock_check(blocker->wait);
    lock.unlock();
    // A younger wait may be one that a short timeout is about to end.
    if (blocker->wait == wait) {
      host_.search_for_deadlock(*blocker);
    }
  }
}

std::optional<TurnScheduler::Blocker> TurnScheduler::blocker_of(TurnQueue::Place place) {
  const Lock lock(turns_mutex);
  if (queue_.find(place) == nullptr) {
    return std::nullopt;
  }
  if (!is_open_) {
    return Blocker{construction_token(), 0, nullptr, creation_};
  }
  // While any work is needed, the blocker's wait may be about to end.
  const auto blocker = top_blocker();
  return blocker && !first_needed_by(stack_.back()) ? blocker : std::nullopt;
}

void TurnScheduler::break_deadlock(TurnQueue::Place place, uint64_t wait,
                                   const std::string& reason) {
  Lock lock(turns_mutex);
  const auto blocker = top_blocker();
  if (!blocker || blocker->wait != wait || queue_.find(place) == nullptr) {
    return;
  }
  TurnRequest request = queue_.take(place);
  if (request.refuse) {
    lock.unlock();
    request.refuse({ErrorKind::Usage, reason});
  } else {
    admit(std::move(request), lock);
  }
}

Turn::Turn(std::shared_ptr<TurnScheduler> scheduler, TurnScheduler::Frame& frame, CallChain chain)
    : scheduler_(std::move(scheduler)), frame_(&frame), chain_(std::move(chain)) {}

Turn::~Turn() {
  if (scheduler_ && !scheduler_->fork_guard_.inherited()) {
    scheduler_->leave();
  }
}

}  // namespace tensorcall::detail
