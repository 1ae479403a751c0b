#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include <c10/util/ScopeExit.h>

#include <tensorcall/train/optimizer.h>
#include <tensorcall/train/step_lock.h>

namespace tensorcall {
namespace detail {

/// A readers-writer lock that holds no thread. Any thread may use it.
class StepLine {
 public:
  struct Waiter {
    bool alone;
    bool admitted = false;
    Promise<void> admission = {};
  };
  using Place = std::list<Waiter>::iterator;

  Place join(bool alone) {
    std::unique_lock lock(mutex_);
    const auto place = waiters_.insert(waiters_.end(), Waiter{alone});
    admit(std::move(lock));
    return place;
  }

  void leave(Place place) {
    std::list<Waiter> gone;  // A promise that is dropped runs callbacks, so it outlives the lock.
    std::unique_lock lock(mutex_);
    gone.splice(gone.end(), waiters_, place);
    admit(std::move(lock));
  }

 private:
  /// Lets in the step at the front, or else the passes before the first step.
  void admit(std::unique_lock<std::mutex> lock) {
    std::vector<Promise<void>> admissions;
    for (Waiter& waiter : waiters_) {
      if (waiter.alone && &waiter != &waiters_.front()) {
        break;
      }
      if (!std::exchange(waiter.admitted, true)) {
        admissions.push_back(waiter.admission);
      }
      if (waiter.alone) {
        break;
      }
    }
    lock.unlock();
    for (const Promise<void>& admission : admissions) {
      admission.set_value();
    }
  }

  std::mutex mutex_;
  std::list<Waiter> waiters_;
};

/// A place in the line. Only its trainer refers to it, so it is given up if that one dies.
class StepTicket {
 public:
  StepTicket(std::shared_ptr<StepLine> line, bool alone)
      : line_(std::move(line)), place_(line_->join(alone)), turn_(place_->admission.get_future()) {}
  StepTicket(StepTicket&&) noexcept = default;
  StepTicket& operator=(StepTicket&&) = delete;
  ~StepTicket() { leave(); }

  Future<void> wait() const { return turn_; }

  void leave() {
    if (const auto line = std::exchange(line_, nullptr)) {
      line->leave(place_);
    }
  }

 private:
  std::shared_ptr<StepLine> line_;
  StepLine::Place place_;
  Future<void> turn_;
};

class StepQueue {
 public:
  StepTicket join(bool alone) const { return {line_, alone}; }

 private:
  std::shared_ptr<StepLine> line_ = std::make_shared<StepLine>();
};

void add_step_lock_functions(Registry& registry) {
  registry.add<&StepQueue::join, &StepTicket::wait, &StepTicket::leave>();
}

}  // namespace detail

StepLock::StepLock()
    : queue_(detail::make_local_ref(*detail::scope_agent(),
                                    detail::make_value<detail::StepQueue>())) {}

StepLock::Pass StepLock::begin_pass() const {
  Pass pass(queue_);
  pass.enter(/*alone=*/false);
  return pass;
}

StepLock::Pass::Pass(Pass&& other) noexcept
    : queue_(std::move(other.queue_)), ticket_(std::exchange(other.ticket_, {})) {}

StepLock::Pass::~Pass() {
  leave();
}

void StepLock::Pass::step(DistributedOptimizer& optimizer, autograd::ContextId context) {
  if (!ticket_.valid()) {
    throw UsageError("this pass has ended; each step needs a begin_pass() of its own");
  }
  leave();
  const auto leave_again = c10::make_scope_exit([this] { leave(); });
  enter(/*alone=*/true);
  optimizer.step(context);
}

void StepLock::Pass::enter(bool alone) {
  ticket_ = queue_.remote<&detail::StepQueue::join>(alone);
  ticket_.rpc_sync<&detail::StepTicket::wait>();
}

void StepLock::Pass::leave() noexcept {
  const auto ticket = std::exchange(ticket_, {});
  try {
    if (ticket.valid()) {
      ticket.rpc_async<&detail::StepTicket::leave>();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The lock's worker is lost or this one has stopped, and the ticket with it.
  }
}

}  // namespace tensorcall
