#include <algorithm>
#include <memory>
#include <pthread.h>

#include <tensorcall/rref/holder.h>

namespace tensorcall::detail {
namespace {

thread_local Holder* holder_of_this_thread = nullptr;
uint64_t waits_so_far = 0;

// A forked child never uses its parent's turnstiles, but may make its own.
[[maybe_unused]] const int turnstiles_fork_handler =
    ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&turnstiles_mutex); });

}  // namespace

constinit std::mutex turnstiles_mutex;

Turn* take_turn_if_given(FutureState& admitted) {
  admitted.set_value({});
  return admitted.error() ? nullptr : static_cast<Turn*>(admitted.value().object.get());
}

Holder* Holder::of_this_thread() {
  Holder* const holder = holder_of_this_thread;
  return holder != nullptr && !holder->is_inherited() ? holder : nullptr;
}

Holder::Holder() {
  holder_of_this_thread = this;
}

Holder::~Holder() {
  holder_of_this_thread = nullptr;
}

void Holder::resume_if_possible() {
  // Once a worker has stopped, its tasks run inside waits, so a thread can have two turns at one.
  const auto is_on_top = [this](const Held& one) {
    return std::ranges::find(held, &one.turnstile->stack_.back(), &Held::frame) != held.end();
  };
  if (wants_to_resume_ && std::ranges::all_of(held, is_on_top)) {
    mark_waiting(false);
    wants_to_resume_ = false;
    resumed_.notify_one();
  }
}

std::vector<uint64_t> Holder::tokens_inside() const {
  std::vector<uint64_t> tokens;
  for (const Held& one : held) {
    for (auto above = one.turnstile->stack_.rbegin(); &*above != one.frame; ++above) {
      tokens.push_back(above->token);
    }
  }
  return tokens;
}

Turnstile::Needs Holder::needs_of(const Turnstile::Frame& frame,
                                  const std::vector<uint64_t>& makers) {
  const auto is_another_methods = [&](uint64_t turn) {
    return turn >> 32U == frame.token >> 32U && static_cast<int32_t>(turn - frame.token) < 0 &&
           turn != frame.first_turn;
  };
  if (std::ranges::any_of(makers, is_another_methods)) {
    return Turnstile::Needs::AnyContinuation;
  }
  return makers.empty() ? Turnstile::Needs::NoContinuation : Turnstile::Needs::OwnContinuations;
}

void Holder::before_wait(const Wait& wait) {
  const Fence fence = Fence::everywhere();
  for (const Held& one : held) {
    one.turnstile->fence_ = fence;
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
    const std::scoped_lock lock(turnstiles_mutex);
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
    held[i].turnstile->admit_next();
  }
}

void Holder::after_wait() {
  std::unique_lock lock(turnstiles_mutex);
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
    one.turnstile->fence_.wait();
  }
}

// The call that is still inside may need the object whose turn has just come. So that turn waits
// like the others.
void Holder::hold_awaited_turn(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  const Turn* const turn = take_turn_if_given(*awaited_turn);
  lock.lock();
  if (turn != nullptr && wants_to_resume_) {
    held.push_back({turn->turnstile_.get(), turn->frame_});
    mark_waiting(true);
    lock.unlock();
    turn->turnstile_->admit_next();
    lock.lock();
  }
}

void Holder::mark_waiting(bool waiting) {
  for (const Held& one : held) {
    one.frame->waiter = waiting ? this : nullptr;
  }
}

Holding::Holding(Turn turn) : turn_(std::move(turn)) {
  if (Holder::of_this_thread() == nullptr) {
    outermost_ = std::make_unique<Holder>();
  }
  {
    const auto lock = lock_unless_outermost();
    Holder::of_this_thread()->held.push_back({turn_.turnstile_.get(), turn_.frame_});
  }
  turn_.turnstile_->fence_.wait();
}

Holding::~Holding() {
  if (turn_.turnstile_->fork_guard_.inherited()) {
    return;
  }
  turn_.turnstile_->fence_ = Fence::everywhere();
  const auto lock = lock_unless_outermost();
  Holder::of_this_thread()->held.pop_back();
}

void Holding::mark(CallScope& scope) const {
  scope.chain = turn_.chain_;
  if (!scope.object) {
    scope.object = turn_.turnstile_;
    scope.turn = turn_.frame_->token;
    scope.first_turn = turn_.frame_->first_turn;
  }
}

std::unique_lock<std::mutex> Holding::lock_unless_outermost() const {
  return outermost_ ? std::unique_lock<std::mutex>() : std::unique_lock(turnstiles_mutex);
}

}  // namespace tensorcall::detail
