#include <algorithm>
#include <array>
#include <poll.h>
#include <span>
#include <sys/epoll.h>

#include <c10/util/thread_name.h>

#include <tensorcall/transport/link/poller.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::microseconds kBurstNap{50};
constexpr std::chrono::microseconds kStandbyNap{250};
// The own thread stands by while pollers come at least this often in each of those naps.
constexpr unsigned kLeastPollersPerNap = 3;
constexpr unsigned kNapsBeforeStandby = 4;
// So it does while this many messages come in each. No call that waits for its reply adds up to
// that.
constexpr unsigned kLeastMessagesPerNap = 64;
constexpr int kLeastMessagesInFlood = 16;

Descriptor open_epoll() {
  return open_withheld("epoll_create", [] { return ::epoll_create1(EPOLL_CLOEXEC); });
}

int control(const Descriptor& epoll, int operation, const Descriptor& fd, uint32_t events,
            Poller::Watcher* watcher = nullptr) {
  epoll_event event{events, {watcher}};
  return ::epoll_ctl(epoll.get(), operation, fd.get(), &event);
}

}  // namespace

Poller::Poller() : events_(open_epoll()), sleep_(open_epoll()) {
  check_call(control(events_, EPOLL_CTL_ADD, wake_signal_.descriptor(), EPOLLIN), "epoll_ctl");
  check_call(control(sleep_, EPOLL_CTL_ADD, events_, EPOLLIN), "epoll_ctl");
}

Poller::~Poller() {
  stop();
}

void Poller::start(std::function<Deadline()> tick, std::function<void()> flush) {
  flush_ = std::move(flush);
  thread_ = std::thread(&Poller::run, this, std::move(tick));
}

void Poller::stop() {
  {
    const std::scoped_lock lock(loop_mutex_);
    stopped_ = true;
  }
  if (thread_.joinable()) {
    own_signal_.notify();
    thread_.join();
  }
}

void Poller::watch(const Descriptor& fd, Watcher& watcher) {
  check_call(control(events_, EPOLL_CTL_ADD, fd, EPOLLIN, &watcher), "epoll_ctl");
}

void Poller::watch_writes(const Descriptor& fd, Watcher& watcher, bool wanted) {
  // This fails only for a descriptor that was just forgotten.
  control(events_, EPOLL_CTL_MOD, fd, wanted ? EPOLLIN | EPOLLOUT : EPOLLIN, &watcher);
}

void Poller::forget(const Descriptor& fd) {
  control(events_, EPOLL_CTL_DEL, fd, 0);
}

void Poller::forget(RingWatcher& ring) {
  std::ranges::replace(rings_, &ring, nullptr);
}

void Poller::post(std::function<void()> task) {
  std::unique_lock lock(tasks_mutex_);
  tasks_.push_back(std::move(task));
  const bool is_first = !has_tasks_.exchange(true);
  lock.unlock();
  if (is_first && pollers_ == 0) {  // The last poller looks for tasks after it has left.
    wake_signal_.notify();
  }
}

std::vector<std::function<void()>> Poller::take_tasks() {
  const std::scoped_lock lock(tasks_mutex_);
  has_tasks_ = false;
  return std::exchange(tasks_, {});
}

bool Poller::flush_soon() {
  if (!stands_by_) {
    return false;
  }
  wants_flush_ = true;
  return stands_by_;
}

void Poller::post_flush_if_wanted() {
  if (wants_flush_ && wants_flush_.exchange(false)) {
    post(flush_);
  }
}

void Poller::begin_polling() {
  ++pollers_;
  post_flush_if_wanted();
  arrivals_.store(arrivals_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (busy_sockets_ > 0 && !pollers_have_sockets_) {
    assign_sockets();
  }
}

void Poller::end_polling(AfterPolling next) {
  if (next == AfterPolling::Sleep) {
    stands_by_ = false;
  }
  if (--pollers_ != 0 || (stands_by_ && !has_tasks_)) {
    return;
  }
  assign_sockets();
  const std::scoped_lock lock(loop_mutex_);
  if (stopped_) {
    return;
  }
  if (next == AfterPolling::Work) {
    stand_by_if_polled_often();
  }
  if (!prepare_to_sleep()) {
    dispatch_memory(Helping::All);
    if (!prepare_to_sleep()) {  // A flood must not keep this thread from its own work.
      wake_signal_.notify();
    }
  }
}

void Poller::stand_by_if_polled_often() {
  if (++departures_ == kLeastPollersPerNap * kNapsBeforeStandby) {
    departures_ = 0;
    const Deadline now = Clock::now();
    if (now - std::exchange(departures_since_, now) < kStandbyNap * kNapsBeforeStandby &&
        !stands_by_.exchange(true)) {
      own_signal_.notify();
    }
  }
}

bool Poller::review_standby(Deadline now) {
  const bool is_first = next_review_ == kNoDeadline;
  if (!is_first && now < next_review_) {
    return false;
  }
  next_review_ = now + kStandbyNap;
  const bool has_pollers = arrivals_.exchange(0) >= kLeastPollersPerNap;
  const bool has_flood = messages_.exchange(0) >= kLeastMessagesPerNap;
  if (!has_pollers && !has_flood && !is_first) {
    stands_by_ = false;
  }
  return has_pollers;
}

void Poller::assign_sockets() {
  const std::scoped_lock lock(sockets_mutex_);
  if (const bool wanted = pollers_ > 0 && busy_sockets_ > 0; pollers_have_sockets_ != wanted) {
    pollers_have_sockets_ = wanted;
    control(sleep_, EPOLL_CTL_MOD, events_, wanted ? 0 : uint32_t{EPOLLIN});
  }
}

void Poller::poll() {
  if (const std::unique_lock lock(loop_mutex_, std::try_to_lock); lock && !stopped_) {
    if (pollers_have_sockets_) {
      dispatch_sockets();
    }
    dispatch_memory(Helping::Few);
  }
}

void Poller::run(const std::function<Deadline()>& tick) {
  c10::setThreadName("tensorcall-io");
  Deadline next_tick = Clock::now();
  for (bool may_sleep = false;;) {
    const bool was_woken = !may_sleep || sleep(next_tick);
    const Deadline now = Clock::now();
    post_flush_if_wanted();
    const bool is_polled = stands_by_ && (review_standby(now) || pollers_ != 0);
    if (!stands_by_) {
      next_review_ = kNoDeadline;
      assign_sockets();
    } else if (is_polled && !was_woken && now < next_tick) {
      continue;  // A poller is better placed to take what has come, since it goes on to run it.
    }
    const std::scoped_lock lock(loop_mutex_);
    if (stopped_) {
      return;
    }
    dispatch_sockets();
    const int messages = dispatch_memory(Helping::All);
    napping_ = messages > 1;
    if (messages >= kLeastMessagesInFlood && !stands_by_.exchange(true)) {
      review_standby(now);
    }
    if (now >= next_tick) {
      next_tick = tick();
      std::erase(rings_, nullptr);
    }
    may_sleep = prepare_to_sleep();
  }
}

bool Poller::sleep(Deadline until) {
  using std::chrono::nanoseconds;
  // A standby that another thread has just ended leaves this one to arrange what follows it.
  const bool looks_in = stands_by_ || wants_flush_ || next_review_ != kNoDeadline;
  const nanoseconds time = napping_ && !stands_by_ ? kBurstNap
                           : looks_in ? kStandbyNap
                                      : std::max(nanoseconds(until - Clock::now()), nanoseconds(0));
  const timespec timeout{time / std::chrono::seconds(1), (time % std::chrono::seconds(1)).count()};
  std::array<pollfd, 2> sources{
      {{sleep_.get(), POLLIN, 0}, {own_signal_.descriptor().get(), POLLIN, 0}}};
  const bool was_woken = ::ppoll(sources.data(), sources.size(), &timeout, nullptr) != 0;
  if (sources[1].revents != 0) {
    own_signal_.reset();
  }
  return was_woken;
}

bool Poller::prepare_to_sleep() {
  // The last poller, or the own thread after its short sleep, comes here again.
  if (pollers_ != 0 || (napping_ && !stands_by_)) {
    return true;
  }
  const auto request_wakeup = [](RingWatcher* ring) {
    return ring == nullptr || ring->request_wakeup();
  };
  return (stands_by_ || std::ranges::all_of(rings_, request_wakeup)) && !has_tasks_;
}

void Poller::dispatch_sockets() {
  std::array<epoll_event, 32> ready;  // NOLINT(*-member-init): the kernel fills it.
  const int count = ::epoll_wait(events_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready.data(), std::max(count, 0))) {
    if (auto* watcher = static_cast<Watcher*>(event.data.ptr)) {
      watcher->on_ready((event.events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0,
                        (event.events & EPOLLOUT) != 0);
    } else {
      wake_signal_.reset();
    }
  }
}

int Poller::dispatch_memory(Helping helping) {
  int messages = 0;
  // NOLINTNEXTLINE(modernize-loop-convert): a message can add to the list.
  for (size_t i = 0; i < rings_.size(); ++i) {
    if (rings_[i] != nullptr) {
      messages += rings_[i]->poll_ring(helping);
    }
  }
  if (messages != 0) {
    messages_.store(messages_.load(std::memory_order_relaxed) + messages,
                    std::memory_order_relaxed);
  }
  if (has_tasks_) {
    for (const auto& task : take_tasks()) {
      task();
    }
  }
  return messages;
}

}  // namespace tensorcall::detail
