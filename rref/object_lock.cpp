#include <algorithm>
#include <memory>

#include <c10/util/ScopeExit.h>

#include <tensorcall/rref/object_lock.h>

namespace tensorcall::detail {
namespace {

thread_local HeldTurns* turns_of_this_thread = nullptr;
uint64_t waits_so_far = 0;

/// Closes a future that waits for a turn, and returns the turn if it has come. One that comes later
/// is destroyed, which passes it on.
Turn* take_turn_if_given(FutureState& admitted) {
  admitted.set_value({});
  return admitted.error() ? nullptr : static_cast<Turn*>(admitted.value().object.get());
}

}  // namespace

std::optional<Turn> ObjectLock::wait_for_turn(const CallChain& chain, Deadline deadline,
                                              bool is_needed) {
  static const auto& name = *new std::string("with_local");
  FutureState* unwatched = nullptr;
  HeldTurns* const holder = HeldTurns::of_this_thread();
  FutureState*& awaited = holder != nullptr ? holder->awaited_turn : unwatched;
  const auto restore = c10::make_scope_exit([&awaited, outer = awaited] { awaited = outer; });
  // It comes round again only if a postponed task, run by the wait, has had a wait of its own.
  do {
    const auto admitted = std::make_shared<FutureState>();
    awaited = admitted.get();
    enter(
        {.name = &name,
         .line = host_.rank,
         .chain = chain,
         .waiter = admitted,
         .admit = [admitted](Turn turn) { admitted->set_value(make_value<Turn>(std::move(turn))); },
         .refuse =
             [admitted, &worker = host_.runtime.name()](const Failure& failure) {
               admitted->set_error(failure.to_exception(name, worker));
             }});
    admitted->wait_until(deadline, is_needed);
    if (Turn* turn = take_turn_if_given(*admitted)) {
      return std::move(*turn);
    }
    admitted->value();  // This throws a refusal.
  } while (Clock::now() < deadline);
  return std::nullopt;
}

void ObjectLock::continue_in_turn(CallScope scope, std::shared_ptr<WaitNode> outcome,
                                  Task continuation) {
  static const auto& name = *new std::string("a method's continuation");
  TurnRequest request{.name = &name,
                      .chain = std::move(scope.chain),
                      .first_turn = scope.first_turn,
                      .waiter = std::move(outcome)};
  request.admit = [scope = std::move(scope),
                   work = std::make_shared<Task>(std::move(continuation))](Turn turn) {
    scope.agent->pool().submit(
        [scope = scope, work, turn = std::move(turn)]() mutable {
          const TurnGuard guard(std::move(turn));
          scope.object.reset();
          guard.extend(scope);
          const ScopeGuard in_scope(std::move(scope));
          (*work)();
        },
        {scope.caller, TaskKind::Awaited});
  };
  enter(std::move(request));
}

bool ObjectLock::is_held_by_this_thread() const {
  const HeldTurns* holder = HeldTurns::of_this_thread();
  return holder != nullptr &&
         std::ranges::find(holder->held, this, &HeldTurns::Held::scheduler) != holder->held.end();
}

HeldTurns* HeldTurns::of_this_thread() {
  HeldTurns* const holder = turns_of_this_thread;
  return holder != nullptr && !holder->is_inherited() ? holder : nullptr;
}

HeldTurns::HeldTurns() {
  turns_of_this_thread = this;
}

HeldTurns::~HeldTurns() {
  turns_of_this_thread = nullptr;
}

void HeldTurns::resume_if_possible() {
  // Once a worker has stopped, its tasks run inside waits, so a thread can have two turns at one.
  const auto is_on_top = [this](const Held& one) {
    return std::ranges::find(held, &one.scheduler->stack_.back(), &Held::frame) != held.end();
  };
  if (wants_to_resume_ && std::ranges::all_of(held, is_on_top)) {
    mark_waiting(false);
    wants_to_resume_ = false;
    resumed_.notify_one();
  }
}

std::vector<uint64_t> HeldTurns::tokens_inside() const {
  std::vector<uint64_t> tokens;
  for (const Held& one : held) {
    for (auto above = one.scheduler->stack_.rbegin(); &*above != one.frame; ++above) {
      tokens.push_back(above->token);
    }
  }
  return tokens;
}

TurnScheduler::Needs HeldTurns::needs_of(const TurnScheduler::Frame& frame,
                                         const std::vector<uint64_t>& makers) {
  const auto is_another_methods = [&](uint64_t turn) {
    return turn >> 32U == frame.token >> 32U && static_cast<int32_t>(turn - frame.token) < 0 &&
           turn != frame.first_turn;
  };
  if (std::ranges::any_of(makers, is_another_methods)) {
    return TurnScheduler::Needs::AnyContinuation;
  }
  return makers.empty() ? TurnScheduler::Needs::NoContinuation
                        : TurnScheduler::Needs::OwnContinuations;
}

void HeldTurns::before_wait(const Wait& wait) {
  const Fence fence = Fence::everywhere();
  for (const Held& one : held) {
    one.scheduler->fence_ = fence;
  }
  std::weak_ptr<WaitNode> future =
      wait.future != nullptr ? wait.future->weak_from_this() : std::weak_ptr<WaitNode>();
  std::vector<uint64_t> makers;
  WaitNode::for_each_awaited({future}, [&](const WaitNode& node, const auto& /*awaited*/) {
    if (const auto turn = node.made_in_turn()) {
      makers.push_back(*turn);
    }
  });
  {
    const std::scoped_lock lock(turns_mutex);
    awaited = std::move(future);
    needs_awaited = wait.is_needed;
    wait_number = ++waits_so_far;
    mark_waiting(true);
    for (const Held& one : held) {
      one.frame->needs = needs_of(*one.frame, makers);
    }
  }
  // NOLINTNEXTLINE(modernize-loop-convert): a task that runs in here can move the elements.
  for (size_t i = 0; i < held.size(); ++i) {
    held[i].scheduler->admit_next();
  }
}

void HeldTurns::after_wait() {
  std::unique_lock lock(turns_mutex);
  needs_awaited = false;
  wants_to_resume_ = true;
  resume_if_possible();
  const size_t taken = held.size();
  if (wants_to_resume_ && awaited_turn != nullptr) {
    hold_awaited_turn(lock);
  }
  resumed_.wait(lock, [this] { return !wants_to_resume_; });
  held.resize(taken);
  lock.unlock();
  for (const Held& one : held) {
    one.scheduler->fence_.wait();
  }
}

// The call that is still inside may need the object whose turn has just come. So that turn waits
// like the others.
void HeldTurns::hold_awaited_turn(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  const Turn* const turn = take_turn_if_given(*awaited_turn);
  lock.lock();
  if (turn != nullptr && wants_to_resume_) {
    held.push_back({turn->scheduler_.get(), turn->frame_});
    mark_waiting(true);
    lock.unlock();
    turn->scheduler_->admit_next();
    lock.lock();
  }
}

void HeldTurns::mark_waiting(bool waiting) {
  for (const Held& one : held) {
    one.frame->waiter = waiting ? this : nullptr;
  }
}

TurnGuard::TurnGuard(Turn turn) : turn_(std::move(turn)) {
  if (HeldTurns::of_this_thread() == nullptr) {
    outermost_ = std::make_unique<HeldTurns>();
  }
  {
    const auto lock = lock_unless_outermost();
    HeldTurns::of_this_thread()->held.push_back({turn_.scheduler_.get(), turn_.frame_});
  }
  turn_.scheduler_->fence_.wait();
}

TurnGuard::~TurnGuard() {
  if (turn_.scheduler_->fork_guard_.inherited()) {
    return;
  }
  turn_.scheduler_->fence_ = Fence::everywhere();
  const auto lock = lock_unless_outermost();
  HeldTurns::of_this_thread()->held.pop_back();
}

void TurnGuard::extend(CallScope& scope) const {
  scope.chain = turn_.chain_;
  if (!scope.object) {
    scope.object = turn_.scheduler_;
    scope.turn = turn_.frame_->token;
    scope.first_turn = turn_.frame_->first_turn;
  }
}

std::unique_lock<std::mutex> TurnGuard::lock_unless_outermost() const {
  return outermost_ ? std::unique_lock<std::mutex>() : std::unique_lock(turns_mutex);
}

}  // namespace tensorcall::detail
