#include <array>
#include <span>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <c10/util/thread_name.h>

#include <tensorcall/transport/tensorpipe/poller.h>
#include <tensorcall/transport/time.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::milliseconds kTickInterval{1000};

Descriptor open_epoll() {
  return Descriptor(check_call(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"));
}

Descriptor open_signal() {
  return Descriptor(check_call(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
}

int control(const Descriptor& epoll, int operation, const Descriptor& fd, uint32_t events,
            Poller::Watcher* watcher = nullptr) {
  epoll_event event{events, {watcher}};
  return ::epoll_ctl(epoll.get(), operation, fd.get(), &event);
}

}  // namespace

Poller::Poller()
    : events_(open_epoll()),
      sleep_(open_epoll()),
      tasks_signal_(open_signal()),
      stop_signal_(open_signal()) {
  check_call(control(events_, EPOLL_CTL_ADD, tasks_signal_, EPOLLIN), "epoll_ctl");
  check_call(control(sleep_, EPOLL_CTL_ADD, events_, EPOLLIN), "epoll_ctl");
  check_call(control(sleep_, EPOLL_CTL_ADD, stop_signal_, EPOLLIN), "epoll_ctl");
}

Poller::~Poller() {
  stop();
}

void Poller::start(std::function<void()> tick) {
  thread_ = std::thread([this, tick = std::move(tick)] { run(tick); });
}

void Poller::stop() {
  {
    const std::scoped_lock turn(turn_);
    stopped_ = true;
  }
  if (thread_.joinable()) {
    ::eventfd_write(stop_signal_.get(), 1);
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

void Poller::post(std::function<void()> task) {
  std::unique_lock lock(tasks_mutex_);
  tasks_.push_back(std::move(task));
  if (tasks_.size() == 1) {
    lock.unlock();
    ::eventfd_write(tasks_signal_.get(), 1);
  }
}

std::vector<std::function<void()>> Poller::take_tasks() {
  const std::scoped_lock lock(tasks_mutex_);
  return std::exchange(tasks_, {});
}

void Poller::begin_polling() {
  const std::scoped_lock lock(pollers_mutex_);
  if (pollers_++ == 0) {
    wake_own_thread_on_events(false);
  }
}

void Poller::end_polling() {
  const std::scoped_lock lock(pollers_mutex_);
  if (--pollers_ == 0) {
    wake_own_thread_on_events(true);
  }
}

void Poller::wake_own_thread_on_events(bool wanted) {
  control(sleep_, EPOLL_CTL_MOD, events_, wanted ? uint32_t{EPOLLIN} : 0);
}

void Poller::poll() {
  if (const std::unique_lock turn(turn_, std::try_to_lock); turn && !stopped_) {
    dispatch();
  }
}

void Poller::run(const std::function<void()>& tick) {
  c10::setThreadName("tensorcall-io");
  Deadline next_tick = Clock::now() + kTickInterval;
  while (true) {
    epoll_event ignored{};
    ::epoll_wait(sleep_.get(), &ignored, 1, kTickInterval.count());
    const std::scoped_lock turn(turn_);
    if (stopped_) {
      return;
    }
    dispatch();
    if (const Deadline now = Clock::now(); now >= next_tick) {
      next_tick = now + kTickInterval;
      tick();
    }
  }
}

void Poller::dispatch() {
  std::array<epoll_event, 32> ready;  // NOLINT(*-member-init): the kernel fills it.
  const int count = ::epoll_wait(events_.get(), ready.data(), ready.size(), 0);
  bool has_tasks = false;
  for (const epoll_event& event : std::span(ready.data(), std::max(count, 0))) {
    if (auto* watcher = static_cast<Watcher*>(event.data.ptr)) {
      watcher->on_ready((event.events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0,
                        (event.events & EPOLLOUT) != 0);
    } else {
      has_tasks = true;
    }
  }
  if (has_tasks) {
    eventfd_t ignored = 0;
    ::eventfd_read(tasks_signal_.get(), &ignored);
    for (const auto& task : take_tasks()) {
      task();
    }
  }
}

}  // namespace tensorcall::detail
