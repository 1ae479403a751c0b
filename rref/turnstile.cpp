#include <algorithm>
#include <utility>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/rref/deadlock.h>
#include <tensorcall/rref/holder.h>
#include <tensorcall/rref/turnstile.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::milliseconds kDeadlockCheckInterval{400};

bool is_open(const FuturePtr& gate) {
  return !gate || gate->done();
}

}  // namespace

Turnstile::Turnstile(AgentCore& agent, uint32_t identity, std::weak_ptr<WaitNode> creation)
    : agent_(agent), identity_(identity), creation_(std::move(creation)) {}

void Turnstile::open() {
  Lock lock(turnstiles_mutex);
  is_open_ = true;
  const bool has_entrants = !queue_.empty();
  lock.unlock();
  if (has_entrants) {
    run_unwound([self = shared_from_this()] { self->admit_next(); });
  }
}

void Turnstile::enter(Entrant entrant) {
  Lock lock(turnstiles_mutex);
  if (stack_.empty() && queue_.empty() && is_open_ && may_start(entrant)) {
    admit(std::move(entrant), lock);
    return;
  }
  const FuturePtr gate = entrant.gate;
  const std::shared_ptr<WaitNode> waiter = std::move(entrant.waiter);
  const EntrantQueue::Place place = queue_.add(std::move(entrant));
  if (waiter) {
    waiter->set_awaited(WaitNode::Turn{weak_from_this(), place});
  }
  lock.unlock();
  if (gate) {
    gate->on_done([self = shared_from_this()] { self->admit_next(); });
  }
  admit_next();
}

std::optional<Turn> Turnstile::wait_for_turn(const CallChain& chain, Deadline deadline) {
  static const auto& name = *new std::string("with_local");
  FutureState* unwatched = nullptr;
  Holder* const holder = Holder::of_this_thread();
  FutureState*& awaited = holder != nullptr ? holder->awaited_turn : unwatched;
  const auto restore = c10::make_scope_exit([&awaited, outer = awaited] { awaited = outer; });
  // It comes round again only if a postponed task, run by the wait, has had a wait of its own.
  do {
    const auto admitted = std::make_shared<FutureState>();
    awaited = admitted.get();
    enter(
        {.name = &name,
         .line = agent_.rank(),
         .chain = chain,
         .waiter = admitted,
         .admit = [admitted](Turn turn) { admitted->set_value(make_value<Turn>(std::move(turn))); },
         .refuse =
             [admitted, &worker = agent_.members().self().name](const Failure& failure) {
               admitted->set_error(failure.to_exception(name, worker));
             }});
    admitted->wait_until(deadline, /*is_needed=*/true);
    if (Turn* turn = take_turn_if_given(*admitted)) {
      return std::move(*turn);
    }
    admitted->value();  // This throws a refusal.
  } while (Clock::now() < deadline);
  return std::nullopt;
}

void Turnstile::continue_in_turn(CallScope scope, std::shared_ptr<WaitNode> outcome,
                                 Task continuation) {
  static const auto& name = *new std::string("a method's continuation");
  Entrant entrant{.name = &name,
                  .chain = std::move(scope.chain),
                  .first_turn = scope.first_turn,
                  .waiter = std::move(outcome)};
  entrant.admit = [scope = std::move(scope),
                   work = std::make_shared<Task>(std::move(continuation))](Turn turn) {
    scope.agent->pool().submit(
        [scope = scope, work, turn = std::move(turn)]() mutable {
          const Holding holding(std::move(turn));
          scope.object.reset();
          holding.mark(scope);
          const ScopeGuard guard(std::move(scope));
          (*work)();
        },
        {scope.caller, TaskKind::Awaited});
  };
  enter(std::move(entrant));
}

bool Turnstile::is_held_by_this_thread() const {
  const Holder* holder = Holder::of_this_thread();
  return holder != nullptr &&
         std::ranges::find(holder->held, this, &Holder::Held::turnstile) != holder->held.end();
}

void Turnstile::admit_next() {
  Lock lock(turnstiles_mutex);
  if (queue_.empty() || !is_open_) {
    return;
  }
  if (const auto place = next_entrant()) {
    admit(queue_.take(*place), lock);
  } else if (const auto blocker = top_blocker()) {
    schedule_deadlock_check(blocker->wait);
  }
}

void Turnstile::admit(Entrant entrant, Lock& lock) {
  const uint64_t token = construction_token() | ++turns_given_;
  Frame& frame = stack_.emplace_back(Frame{
      token, entrant.first_turn != 0 ? entrant.first_turn : token, entrant.name, !stack_.empty()});
  Turn turn(shared_from_this(), frame, extend(std::move(entrant.chain), frame));
  lock.unlock();
  entrant.admit(std::move(turn));
}

bool Turnstile::may_start(const Entrant& entrant) {
  const Rank caller = entrant.line;
  if (!is_open(entrant.gate)) {
    return false;
  }
  // A stopped agent holds nobody back, and its services may be in the middle of stopping.
  if (caller == Entrant::kContinuations || agent_.stopped()) {
    return true;
  }
  auto& windows = agent_.service<Windows>();
  if (windows.has_room(caller, Window::Replies)) {
    return true;
  }
  if (held_lines_.contains(caller)) {
    return false;
  }
  const bool is_held = windows.hold_until_replies_fit(caller, [self = shared_from_this(), caller] {
    Lock lock(turnstiles_mutex);
    self->held_lines_.erase(caller);
    lock.unlock();
    self->admit_next();
  });
  if (is_held) {
    held_lines_.insert(caller);
  }
  return !is_held;
}

std::optional<EntrantQueue::Place> Turnstile::next_entrant() {
  if (stack_.empty()) {
    return queue_.next_in_rotation([this](const Entrant& entrant) { return may_start(entrant); });
  }
  const auto needed =
      stack_.back().waiter != nullptr ? first_needed_by(stack_.back()) : std::nullopt;
  return needed && is_open(queue_.find(*needed)->gate) ? needed : std::nullopt;
}

std::optional<EntrantQueue::Place> Turnstile::first_needed_by(const Frame& top) const {
  std::optional<EntrantQueue::Place> first;
  const auto consider = [&](std::optional<EntrantQueue::Place> place) {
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
CallChain Turnstile::extend(CallChain chain, const Frame& frame) const {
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

void Turnstile::leave() {
  {
    const std::scoped_lock lock(turnstiles_mutex);
    stack_.pop_back();
    // The turn below comes before further entrants, which could otherwise starve it.
    if (!stack_.empty() && stack_.back().waiter != nullptr) {
      stack_.back().waiter->resume_if_possible();
    }
    if (queue_.empty()) {
      return;
    }
  }
  run_unwound([self = shared_from_this()] { self->admit_next(); });
}

std::optional<Turnstile::Blocker> Turnstile::top_blocker() const {
  const Holder* waiter = stack_.empty() ? nullptr : stack_.back().waiter;
  if (waiter == nullptr || !waiter->needs_awaited) {
    return std::nullopt;
  }
  return Blocker{stack_.back().token, waiter->wait_number, stack_.back().name, waiter->awaited};
}

void Turnstile::schedule_deadlock_check(uint64_t wait) {
  if (!std::exchange(deadlock_check_scheduled_, true)) {
    agent_.timers().schedule(Clock::now() + kDeadlockCheckInterval,
                             [weak = weak_from_this(), &agent = agent_, wait] {
                               const NoUserCode timing(agent);
                               if (const auto self = weak.lock()) {
                                 self->check_for_deadlock(wait);
                               }
                             });
  }
}

void Turnstile::check_for_deadlock(uint64_t wait) {
  Lock lock(turnstiles_mutex);
  deadlock_check_scheduled_ = false;
  if (const auto blocker = queue_.empty() ? std::nullopt : top_blocker()) {
    schedule_deadlock_check(blocker->wait);
    lock.unlock();
    // A younger wait may be one that a short timeout is about to end.
    if (blocker->wait == wait) {
      search_for_deadlock(agent_, *blocker);
    }
  }
}

std::optional<Turnstile::Blocker> Turnstile::blocker_of(EntrantQueue::Place place) {
  const Lock lock(turnstiles_mutex);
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

void Turnstile::break_deadlock(EntrantQueue::Place place, uint64_t wait,
                               const std::string& reason) {
  Lock lock(turnstiles_mutex);
  const auto blocker = top_blocker();
  if (!blocker || blocker->wait != wait || queue_.find(place) == nullptr) {
    return;
  }
  Entrant entrant = queue_.take(place);
  if (entrant.refuse) {
    lock.unlock();
    entrant.refuse({ErrorKind::Usage, reason});
  } else {
    admit(std::move(entrant), lock);
  }
}

Turn::Turn(std::shared_ptr<Turnstile> turnstile, Turnstile::Frame& frame, CallChain chain)
    : turnstile_(std::move(turnstile)), frame_(&frame), chain_(std::move(chain)) {}

Turn::~Turn() {
  if (turnstile_ && !turnstile_->fork_guard_.inherited()) {
    turnstile_->leave();
  }
}

}  // namespace tensorcall::detail
