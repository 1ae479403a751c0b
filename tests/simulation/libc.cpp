// The functions through which the standard library starts threads, waits and tells the time. A
// program's own definitions take the place of libc's, also in the libraries that it loads. These
// turn to the calling thread's Scheduler, or to libc if it has none.
//
// A mutex keeps its real state, so one that outlives a simulation works on. No thread ever sleeps
// on it: one that finds it taken waits in the scheduler, and tries again.

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <ctime>
#include <dlfcn.h>
#include <linux/futex.h>
#include <string_view>
#include <sys/syscall.h>
#include <unistd.h>

#include "simulation/scheduler.h"

namespace {

using tensorcall::test::Scheduler;

void* next_definition(std::atomic<void*>& cache, const char* name) {
  void* function = cache.load(std::memory_order_relaxed);
  if (function == nullptr) {
    // Before glibc 2.36, dlsym finds an obsolete version of the functions for condition variables.
    function = std::string_view(name).starts_with("pthread_cond_")
                   ? ::dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2")
                   : nullptr;
    function = function != nullptr ? function : ::dlsym(RTLD_NEXT, name);
    cache.store(function, std::memory_order_relaxed);
  }
  return function;
}

// The cache is constant-initialised, since the guard of any other static would call these
// functions.
#define REAL(name)                                                             \
  [] {                                                                         \
    static constinit std::atomic<void*> cache = nullptr;                       \
    return reinterpret_cast<decltype(&::name)>(next_definition(cache, #name)); \
  }()

Scheduler::Time to_time(const timespec& time) {
  constexpr auto kLatest = std::chrono::duration_cast<std::chrono::seconds>(Scheduler::kNever / 2);
  return time.tv_sec >= kLatest.count()
             ? Scheduler::kNever
             : std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

Scheduler::Time after(const Scheduler& scheduler, const timespec& length) {
  const Scheduler::Time time = to_time(length);
  return time == Scheduler::kNever ? time : scheduler.now() + time;
}

int lock_mutex(Scheduler& scheduler, pthread_mutex_t* mutex) {
  int result = 0;
  while ((result = ::pthread_mutex_trylock(mutex)) == EBUSY) {
    scheduler.wait(mutex, "a mutex");
  }
  return result;
}

int unlock_mutex(Scheduler& scheduler, pthread_mutex_t* mutex) {
  scheduler.wake_all(mutex);
  return REAL(pthread_mutex_unlock)(mutex);
}

int wait_for_signal(Scheduler& scheduler, pthread_cond_t* condition, pthread_mutex_t* mutex,
                    Scheduler::Time deadline) {
  unlock_mutex(scheduler, mutex);
  const bool was_signalled = scheduler.wait(condition, "a condition variable", deadline);
  lock_mutex(scheduler, mutex);
  return was_signalled ? 0 : ETIMEDOUT;
}

/// `std::future`, atomic waits and the guards of static variables use futexes directly.
long futex(Scheduler& scheduler, const int* word, int operation, int value, const timespec* time) {
  if (operation != FUTEX_WAIT && operation != FUTEX_WAIT_BITSET) {
    scheduler.wake_all(word);  // Whoever waits on a futex must expect to be woken for nothing.
    return 0;
  }
  const Scheduler::Time deadline = time == nullptr           ? Scheduler::kNever
                                   : operation == FUTEX_WAIT ? after(scheduler, *time)
                                                             : to_time(*time);
  const bool has_changed = *word != value;
  if (!has_changed && scheduler.wait(word, "a futex", deadline)) {
    return 0;
  }
  errno = has_changed ? EAGAIN : ETIMEDOUT;
  return -1;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int pthread_create(pthread_t* handle, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) noexcept {
  Scheduler* scheduler = Scheduler::current();
  return scheduler != nullptr
             ? scheduler->start_thread(REAL(pthread_create), handle, body, argument)
             : REAL(pthread_create)(handle, attributes, body, argument);
}

int pthread_join(pthread_t handle, void** result) {
  if (Scheduler* scheduler = Scheduler::current()) {
    scheduler->wait_for_end_of(handle);
  }
  return REAL(pthread_join)(handle, result);
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) {
    return REAL(pthread_mutex_lock)(mutex);
  }
  scheduler->maybe_preempt(__builtin_return_address(0));
  return lock_mutex(*scheduler, mutex);
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  Scheduler* scheduler = Scheduler::current();
  if (scheduler == nullptr) {
    return REAL(pthread_mutex_unlock)(mutex);
  }
  const int result = unlock_mutex(*scheduler, mutex);
  scheduler->maybe_preempt(__builtin_return_address(0));
  return result;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  Scheduler* scheduler = Scheduler::current();
  return scheduler != nullptr ? wait_for_signal(*scheduler, condition, mutex, Scheduler::kNever)
                              : REAL(pthread_cond_wait)(condition, mutex);
}

int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                           const timespec* deadline) {
  Scheduler* scheduler = Scheduler::current();
  return scheduler != nullptr ? wait_for_signal(*scheduler, condition, mutex, to_time(*deadline))
                              : REAL(pthread_cond_timedwait)(condition, mutex, deadline);
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* deadline) {
  Scheduler* scheduler = Scheduler::current();
  return scheduler != nullptr ? wait_for_signal(*scheduler, condition, mutex, to_time(*deadline))
                              : REAL(pthread_cond_clockwait)(condition, mutex, clock, deadline);
}

int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  if (Scheduler* scheduler = Scheduler::current()) {
    scheduler->wake_one(condition);
    return 0;
  }
  return REAL(pthread_cond_signal)(condition);
}

int pthread_cond_broadcast(pthread_cond_t* condition) noexcept {
  if (Scheduler* scheduler = Scheduler::current()) {
    scheduler->wake_all(condition);
    return 0;
  }
  return REAL(pthread_cond_broadcast)(condition);
}

// All clocks read the same, so a deadline needs no conversion between them.
int clock_gettime(clockid_t clock, timespec* time) noexcept {
  if (const Scheduler* scheduler = Scheduler::current()) {
    const int64_t now = scheduler->now().count();
    *time = {now / std::nano::den, now % std::nano::den};
    return 0;
  }
  return REAL(clock_gettime)(clock, time);
}

int nanosleep(const timespec* length, timespec* left) {
  if (Scheduler* scheduler = Scheduler::current()) {
    scheduler->wait(nullptr, "the end of a sleep", after(*scheduler, *length));
    return 0;
  }
  return REAL(nanosleep)(length, left);
}

int sched_yield() noexcept {
  if (Scheduler* scheduler = Scheduler::current()) {
    scheduler->yield();
    return 0;
  }
  return REAL(sched_yield)();
}

// Like libc's, this reads six arguments, however many the caller has passed.
long syscall(long number, ...) noexcept {
  std::array<void*, 6> words{};
  va_list arguments;
  va_start(arguments, number);
  for (void*& word : words) {
    word = va_arg(arguments, void*);
  }
  va_end(arguments);
  if (Scheduler* scheduler = Scheduler::current(); scheduler != nullptr && number == SYS_futex) {
    const auto as_int = [](void* word) { return static_cast<int>(reinterpret_cast<long>(word)); };
    return futex(*scheduler, static_cast<const int*>(words[0]), as_int(words[1]) & FUTEX_CMD_MASK,
                 as_int(words[2]), static_cast<const timespec*>(words[3]));
  }
  return REAL(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

}  // extern "C"
#pragma GCC visibility pop
