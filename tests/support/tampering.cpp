#include "support/tampering.h"

#include <list>
#include <mutex>
#include <set>

#include <tensorcall/agent/runtime/timers.h>

#include "support/patience.h"

namespace tensorcall::test {
namespace {

using detail::Clock;
using detail::Rank;

/// `mutex_` guards `decide_` and the queue. Only the timer's thread sends from the queue.
class TamperedTransport final : public detail::Transport {
 public:
  TamperedTransport(std::unique_ptr<Transport> inner,
                    std::function<Fate(int, const Message&)> decide)
      : inner_(std::move(inner)), decide_(std::move(decide)) {}

  void start(Receiver& receiver) override { inner_->start(receiver); }
  void add_peer(Rank peer, const detail::Contact& contact) override {
    inner_->add_peer(peer, contact);
  }
  void drop_peer(Rank peer, const std::string& cause) override { inner_->drop_peer(peer, cause); }
  void begin_polling() override { inner_->begin_polling(); }
  void poll() override { inner_->poll(); }
  void end_polling(detail::AfterPolling next) override { inner_->end_polling(next); }
  Traffic traffic() const override { return inner_->traffic(); }

  void close() override {
    timers_.stop();
    inner_->close();
  }

  void send(Rank to, Message message) override {
    std::unique_lock lock(mutex_);
    const Fate fate = decide_(to, message);
    const bool waits = message.header.lane != 0 || fate.delay > 0s || fate.hold.valid();
    const Queued entry{to, std::move(message), fate, Clock::now() + fate.delay};
    if (!waits) {
      lock.unlock();
      deliver(entry);
      return;
    }
    if (queue_.empty()) {
      timers_.schedule(Clock::now(), [this] { deliver_due(); });
    }
    queue_.push_back(entry);
  }

 private:
  struct Queued {
    Rank to;
    Message message;
    Fate fate;
    Clock::time_point due;
  };

  void deliver(const Queued& entry) {
    for (int copy = 0; copy < entry.fate.copies; ++copy) {
      inner_->send(entry.to, entry.message);
    }
  }

  void deliver_due() {
    std::list<Queued> due;
    std::set<std::pair<Rank, uint64_t>> blocked_lanes;
    std::unique_lock lock(mutex_);
    for (auto next = queue_.begin(); next != queue_.end();) {
      const auto entry = next++;
      const std::pair lane(entry->to, entry->message.header.lane);
      const Future<void>& hold = entry->fate.hold;
      if (entry->due <= Clock::now() && (!hold.valid() || hold.done()) &&
          !blocked_lanes.contains(lane)) {
        due.splice(due.end(), queue_, entry);
      } else if (lane.second != 0) {
        blocked_lanes.insert(lane);
      }
    }
    if (!queue_.empty()) {
      timers_.schedule(Clock::now() + 500us, [this] { deliver_due(); });
    }
    lock.unlock();
    for (const Queued& entry : due) {
      deliver(entry);
    }
  }

  const std::unique_ptr<Transport> inner_;
  std::mutex mutex_;
  std::function<Fate(int, const Message&)> decide_;
  std::list<Queued> queue_;
  detail::Timers timers_;
};

}  // namespace

detail::TransportWrapper tamper(std::function<Fate(int to, const Message&)> decide) {
  return [decide = std::move(decide)](std::unique_ptr<detail::Transport> inner) {
    return std::make_unique<TamperedTransport>(std::move(inner), decide);
  };
}

}  // namespace tensorcall::test
