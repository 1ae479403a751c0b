#include <future>
#include <system_error>
#include <uv.h>

#include <c10/util/thread_name.h>

#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/transport/connection/event_loop.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::microseconds kAwakeTime{400};
constexpr std::chrono::milliseconds kCrowdedTime{250};

void check_uv(int status, const char* action) {
  if (status < 0) {
    throw std::system_error(-status, std::generic_category(), action);
  }
}

/// libuv uses a handle until the end of the loop's round, so it is freed only then.
template <class Handle>
void close_and_free(Handle* handle) {
  uv_close(reinterpret_cast<uv_handle_t*>(&handle->native),
           [](uv_handle_t* closed) { delete static_cast<Handle*>(closed->data); });
}

}  // namespace

struct EventLoop::Handles {
  void close() {
    uv_close(reinterpret_cast<uv_handle_t*>(&wakeup), nullptr);
    uv_close(reinterpret_cast<uv_handle_t*>(&idle), nullptr);
  }

  uv_loop_t loop;
  uv_async_t wakeup;
  uv_idle_t idle;
};

struct EventLoop::Watch::Handle {
  Task on_ready;
  uv_poll_t native = {};
  int events = 0;
};

struct EventLoop::Timer::Handle {
  Task on_time;
  uv_timer_t native = {};
};

EventLoop::Watch::Watch(EventLoop& loop, const Descriptor& socket, Task on_ready) {
  auto handle = std::make_unique<Handle>(Handle{std::move(on_ready)});
  check_uv(uv_poll_init(&loop.handles_->loop, &handle->native, socket.get()), "uv_poll_init");
  handle_ = handle.release();
  handle_->native.data = handle_;
}

EventLoop::Watch::~Watch() {
  close_and_free(handle_);
}

void EventLoop::Watch::want(bool reading, bool writing) {
  const int events = (reading ? int{UV_READABLE} : 0) | (writing ? int{UV_WRITABLE} : 0);
  if (std::exchange(handle_->events, events) == events) {
    return;
  }
  uv_poll_start(&handle_->native, events, [](uv_poll_t* native, int status, int /*ready*/) {
    Handle& handle = *static_cast<Handle*>(native->data);
    handle.events = status < 0 ? 0 : handle.events;
    handle.on_ready();
  });
}

EventLoop::Timer::Timer(EventLoop& loop, Task on_time) : handle_(new Handle{std::move(on_time)}) {
  uv_timer_init(&loop.handles_->loop, &handle_->native);
  handle_->native.data = handle_;
}

EventLoop::Timer::~Timer() {
  close_and_free(handle_);
}

void EventLoop::Timer::start(Duration delay) {
  uv_timer_start(
      &handle_->native, [](uv_timer_t* native) { static_cast<Handle*>(native->data)->on_time(); },
      std::max<int64_t>(std::chrono::ceil<std::chrono::milliseconds>(delay).count(), 1), 0);
}

EventLoop::EventLoop(const char* thread_name) : handles_(std::make_unique<Handles>()) {
  uv_loop_t* const loop = &handles_->loop;
  check_uv(uv_loop_init(loop), "uv_loop_init");
  // The loop has opened the descriptor that this needs, so it cannot fail.
  uv_async_init(loop, &handles_->wakeup,
                [](uv_async_t* wakeup) { static_cast<EventLoop*>(wakeup->data)->run_tasks(); });
  uv_idle_init(loop, &handles_->idle);
  handles_->wakeup.data = handles_->idle.data = this;
  try {
    thread_ = std::thread([loop, thread_name] {
      c10::setThreadName(thread_name);
      uv_run(loop, UV_RUN_DEFAULT);
      uv_loop_close(loop);
    });
  } catch (const std::system_error&) {
    handles_->close();
    uv_run(loop, UV_RUN_DEFAULT);
    uv_loop_close(loop);
    throw;
  }
}

EventLoop::~EventLoop() {
  stop();
}

void EventLoop::keep_awake() {
  if (const Deadline now = Clock::now();
      now >= crowded_until_ && has_time_to_spin() &&
      uv_is_closing(reinterpret_cast<uv_handle_t*>(&handles_->idle)) == 0) {
    awake_until_ = now + kAwakeTime;
    has_worked_ = true;
    uv_idle_start(&handles_->idle,
                  [](uv_idle_t* idle) { static_cast<EventLoop*>(idle->data)->on_idle(); });
  }
}

void EventLoop::on_idle() {
  if (std::exchange(has_worked_, false)) {
    return;
  }
  const Deadline before = Clock::now();
  if (before >= awake_until_) {
    uv_idle_stop(&handles_->idle);
    return;
  }
  std::this_thread::yield();
  if (const Deadline now = Clock::now(); now - before >= kCoreTaken) {
    crowded_until_ = now + kCrowdedTime;
  }
}

void EventLoop::post(Task task) {
  const std::scoped_lock lock(mutex_);
  if (!stopped_) {
    tasks_.push_back(std::move(task));
    uv_async_send(&handles_->wakeup);
  }
}

void EventLoop::run_tasks() {
  const auto take = [this](std::vector<Task>& tasks) {
    const std::scoped_lock lock(mutex_);
    return &tasks == &tasks_ || tasks_.empty() ? std::exchange(tasks, {}) : std::vector<Task>();
  };
  for (std::vector<Task>* tasks : {&tasks_, &when_idle_}) {
    for (Task& task : take(*tasks)) {
      std::exchange(task, nullptr)();  // What it holds is freed before the next one runs.
    }
  }
}

void EventLoop::finish_tasks() {
  const auto idle = std::make_shared<std::promise<void>>();
  const std::future<void> is_idle = idle->get_future();
  std::unique_lock lock(mutex_);
  if (!stopped_) {
    when_idle_.emplace_back([idle] { idle->set_value(); });
    uv_async_send(&handles_->wakeup);
    lock.unlock();
    is_idle.wait();
  }
}

void EventLoop::stop() {
  finish_tasks();
  std::unique_lock lock(mutex_);
  if (!std::exchange(stopped_, true)) {
    when_idle_.emplace_back([this] { handles_->close(); });
    uv_async_send(&handles_->wakeup);
    lock.unlock();
    thread_.join();
  }
}

}  // namespace tensorcall::detail
