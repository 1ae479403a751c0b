#include <algorithm>
#include <array>
#include <poll.h>
#include <span>
#include <sys/epoll.h>

#include <c10/util/thread_name.h>

#include <tensorcall/transport/link/poller.h>

namespace tensorcall::detail {
namespace {

constexpr timespec kNap{0, 50'000};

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
  check_call(control(sleep_, EPOLL_CTL_ADD, stop_signal_.descriptor(), EPOLLIN), "epoll_ctl");
}

Poller::~Poller() {
  stop();
}

void Poller::start(Duration interval, std::function<void()> tick) {
  thread_ = std::thread([this, interval, tick = std::move(tick)] { run(interval, tick); });
}

void Poller::stop() {
  {
    const std::scoped_lock lock(loop_mutex_);
    stopped_ = true;
  }
  if (thread_.joinable()) {
    stop_signal_.notify();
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

void Poller::begin_polling() {
  const std::scoped_lock lock(pollers_mutex_);
  ++pollers_;
  hand_sockets_to_pollers(busy_sockets_ > 0);
}

void Poller::end_polling() {
  {
    const std::scoped_lock lock(pollers_mutex_);
    if (--pollers_ != 0) {
      return;
    }
    hand_sockets_to_pollers(false);
  }
  const std::scoped_lock lock(loop_mutex_);
  if (stopped_ || prepare_to_sleep()) {
    return;
  }
  dispatch_memory();
  if (!prepare_to_sleep()) {  // A flood must not keep this thread from its own work.
    wake_signal_.notify();
  }
}

void Poller::hand_sockets_to_pollers(bool wanted) {
  if (pollers_have_sockets_ != wanted) {
    pollers_have_sockets_ = wanted;
    control(sleep_, EPOLL_CTL_MOD, events_, wanted ? 0 : uint32_t{EPOLLIN});
  }
}

void Poller::poll() {
  if (const std::unique_lock lock(loop_mutex_, std::try_to_lock); lock && !stopped_) {
    if (pollers_have_sockets_) {
      dispatch_sockets();
    }
    dispatch_memory();
  }
}

void Poller::run(Duration interval, const std::function<void()>& tick) {
  c10::setThreadName("tensorcall-io");
  Deadline next_tick = Clock::now() + interval;
  for (bool may_sleep = false;;) {
    const auto time = std::chrono::ceil<std::chrono::milliseconds>(next_tick - Clock::now());
    if (pollfd sleep{sleep_.get(), POLLIN, 0}; napping_) {
      ::ppoll(&sleep, 1, &kNap, nullptr);
    } else if (epoll_event ignored{}; may_sleep && time.count() > 0) {
      ::epoll_wait(sleep_.get(), &ignored, 1, static_cast<int>(time.count()));
    }
    const std::scoped_lock lock(loop_mutex_);
    if (stopped_) {
      return;
    }
    dispatch_sockets();
    napping_ = dispatch_memory() > 1;
    if (const Deadline now = Clock::now(); now >= next_tick) {
      next_tick = now + interval;
      tick();
      std::erase(rings_, nullptr);
    }
    may_sleep = prepare_to_sleep();
  }
}

bool Poller::prepare_to_sleep() {
  if (pollers_ != 0 || napping_) {
    return true;  // The last poller, or the own thread after its short sleep, comes here again.
  }
  return std::ranges::all_of(
             rings_, [](RingWatcher* ring) { return ring == nullptr || ring->request_wakeup(); }) &&
         !has_tasks_;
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

int Poller::dispatch_memory() {
  int messages = 0;
  // NOLINTNEXTLINE(modernize-loop-convert): a message can add to the list.
  for (size_t i = 0; i < rings_.size(); ++i) {
    if (rings_[i] != nullptr) {
      messages += rings_[i]->poll_ring();
    }
  }
  if (has_tasks_) {
    for (const auto& task : take_tasks()) {
      task();
    }
  }
  return messages;
}

}  // namespace tensorcall::detail
