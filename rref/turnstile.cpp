#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <vector>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/waiting.h>
#include <tensorcall/rref/turnstile.h>

namespace tensorcall::detail {
namespace {

constinit std::mutex turnstiles_mutex;

bool has_token(const CallChain& chain, uint64_t token) {
  return std::ranges::find(chain, token) != chain.end();
}

/// The turn, if it has come. One that comes later is destroyed, which passes it on.
Turnstile::Turn* last_chance(FutureState& admitted) {
  admitted.set_value({});
  return static_cast<Turnstile::Turn*>(admitted.value().object.get());
}

}  // namespace

/// The turns that one thread holds.
class Turnstile::Holder final : public WaitObserver {
 public:
  struct Held {
    Turnstile* turnstile;
    Frame* frame;
  };

  static thread_local Holder* of_this_thread;

  Holder() { of_this_thread = this; }
  ~Holder() override { of_this_thread = nullptr; }

  /// Takes the turns back if the wait is over and nobody is inside any of them. Needs the lock.
  void resume_if_possible() {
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

  /// Whether the chain comes from a call that is inside one of the turns. Needs the lock.
  bool is_held_up_by_cause_of(const CallChain& chain) const {
    return std::ranges::any_of(held, [&](const Held& one) {
      for (auto above = one.turnstile->stack_.rbegin(); &*above != one.frame; ++above) {
        if (has_token(chain, above->token)) {
          return true;
        }
      }
      return false;
    });
  }

  /// Only its own thread changes this, and under the lock while it has a turn that may be waiting.
  std::vector<Held> held;
  /// While its thread is in `wait_for_turn`, where the turn will be put. Only that thread uses it.
  FutureState* awaited_turn = nullptr;

 private:
  void before_wait() override {
    const Fence fence = Fence::everywhere();
    for (const Held& one : held) {
      one.turnstile->fence_ = fence;
    }
    {
      const std::scoped_lock lock(turnstiles_mutex);
      mark_waiting(true);
    }
    // NOLINTNEXTLINE(modernize-loop-convert): a task that runs in here can move the elements.
    for (size_t i = 0; i < held.size(); ++i) {
      held[i].turnstile->admit_next();
    }
  }

  void after_wait() override {
    std::unique_lock lock(turnstiles_mutex);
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

  /// The call that is still inside may need the object whose turn has just come. So that turn
  /// waits like the others.
  void hold_awaited_turn(std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    const Turn* const turn = last_chance(*awaited_turn);
    lock.lock();
    if (turn != nullptr && wants_to_resume_) {
      held.push_back({turn->turnstile_.get(), turn->frame_});
      mark_waiting(true);
      lock.unlock();
      turn->turnstile_->admit_next();
      lock.lock();
    }
  }

  void mark_waiting(bool waiting) {
    for (const Held& one : held) {
      one.frame->waiter = waiting ? this : nullptr;
    }
  }

  bool wants_to_resume_ = false;
  std::condition_variable resumed_;
};

thread_local Turnstile::Holder* Turnstile::Holder::of_this_thread = nullptr;

Turnstile::Turnstile(uint32_t identity, FuturePtr opened)
    : identity_(identity), opened_(std::move(opened)) {}

void Turnstile::enter(CallChain chain, const FuturePtr& gate, Admit admit) {
  std::unique_lock lock(turnstiles_mutex);
  queue_.push_back({std::move(chain), gate, std::move(admit)});
  const bool watch_opened = !std::exchange(watching_opened_, true);
  lock.unlock();
  for (const FuturePtr& awaited : {gate, watch_opened ? opened_ : nullptr}) {
    if (awaited) {
      awaited->on_done([self = shared_from_this()] { self->admit_next(); });
    }
  }
  admit_next();
}

std::optional<Turnstile::Turn> Turnstile::wait_for_turn(const CallChain& chain, Deadline deadline) {
  FutureState* unwatched = nullptr;
  Holder* const holder = Holder::of_this_thread;
  FutureState*& awaited = holder != nullptr ? holder->awaited_turn : unwatched;
  const auto restore = c10::make_scope_exit([&awaited, outer = awaited] { awaited = outer; });
  // It comes round again only if a postponed task, run by the wait, has had a wait of its own.
  do {
    const auto admitted = std::make_shared<FutureState>();
    awaited = admitted.get();
    enter(chain, nullptr,
          [admitted](Turn turn) { admitted->set_value(make_value<Turn>(std::move(turn))); });
    admitted->wait_until(deadline);
    if (Turn* turn = last_chance(*admitted)) {
      return std::move(*turn);
    }
  } while (Clock::now() < deadline);
  return std::nullopt;
}

bool Turnstile::is_held_by_this_thread() const {
  const Holder* holder = Holder::of_this_thread;
  return holder != nullptr &&
         std::ranges::find(holder->held, this, &Holder::Held::turnstile) != holder->held.end();
}

void Turnstile::admit_next() {
  std::unique_lock lock(turnstiles_mutex);
  const auto next = next_entrant();
  if (next == queue_.end() || (next->gate && !next->gate->done()) || !opened_->done()) {
    return;
  }
  Entrant entrant = std::move(*next);
  queue_.erase(next);
  const uint64_t token = uint64_t{identity_} << 32U | ++turns_given_;
  CallChain chain = extend(std::move(entrant.chain), token);
  Turn turn(shared_from_this(), stack_.emplace_back(Frame{token}), std::move(chain));
  lock.unlock();
  entrant.admit(std::move(turn));
}

std::deque<Turnstile::Entrant>::iterator Turnstile::next_entrant() {
  if (stack_.empty()) {
    return queue_.begin();
  }
  if (stack_.back().waiter == nullptr) {
    return queue_.end();
  }
  return std::ranges::find_if(queue_, [&top = stack_.back()](const Entrant& entrant) {
    return has_token(entrant.chain, top.token) || top.waiter->is_held_up_by_cause_of(entrant.chain);
  });
}

// Dropping the tokens of turns that are over keeps an endless exchange of calls from growing it.
CallChain Turnstile::extend(CallChain chain, uint64_t token) const {
  const auto is_over = [this](uint64_t old) {
    return old >> 32U == identity_ && std::ranges::find(stack_, old, &Frame::token) == stack_.end();
  };
  std::erase_if(chain, is_over);
  if (chain.size() >= kMaxCallChain) {
    chain.erase(chain.begin());
  }
  chain.push_back(token);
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

Turnstile::Turn::Turn(std::shared_ptr<Turnstile> turnstile, Frame& frame, CallChain chain)
    : turnstile_(std::move(turnstile)), frame_(&frame), chain_(std::move(chain)) {}

Turnstile::Turn::~Turn() {
  if (turnstile_) {
    turnstile_->leave();
  }
}

Turnstile::Holding::Holding(Turn turn) : turn_(std::move(turn)) {
  if (Holder::of_this_thread == nullptr) {
    outermost_ = std::make_unique<Holder>();
  }
  {
    const auto lock = lock_unless_outermost();
    Holder::of_this_thread->held.push_back({turn_.turnstile_.get(), turn_.frame_});
  }
  turn_.turnstile_->fence_.wait();
}

Turnstile::Holding::~Holding() {
  turn_.turnstile_->fence_ = Fence::everywhere();
  const auto lock = lock_unless_outermost();
  Holder::of_this_thread->held.pop_back();
}

std::unique_lock<std::mutex> Turnstile::Holding::lock_unless_outermost() const {
  return outermost_ ? std::unique_lock<std::mutex>() : std::unique_lock(turnstiles_mutex);
}

}  // namespace tensorcall::detail
