#include "simulation/scheduler.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <link.h>
#include <sched.h>
#include <semaphore.h>
#include <string_view>
#include <utility>

namespace tensorcall::test {
namespace {

// Threads that poll never all wait at once, so their hang shows only as a run that does not end.
constexpr uint64_t kMostSwitches = 2'000'000;
// glibc keeps 40 MiB of stacks for reuse, which is only five of the default size.
constexpr size_t kStackBytes = size_t{512} << 10U;

/// Whether an instruction is in this program or in tensorcall. libtorch takes locks on first use
/// that it never takes again, so a preemption there would make a run depend on the runs before it.
bool is_our_code(const void* code) {
  using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;
  static const Ranges ours = [] {
    Ranges found;
    const auto add = [](dl_phdr_info* object, size_t /*size*/, void* ranges) {
      const std::string_view path = object->dlpi_name;
      if (path.empty() || path.substr(path.rfind('/') + 1).starts_with("libtensorcall")) {
        for (int i = 0; i < object->dlpi_phnum; ++i) {
          if (const auto& segment = object->dlpi_phdr[i]; (segment.p_flags & PF_X) != 0) {
            const uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
            static_cast<Ranges*>(ranges)->emplace_back(begin, begin + segment.p_memsz);
          }
        }
      }
      return 0;
    };
    ::dl_iterate_phdr(add, &found);
    return found;
  }();
  return std::ranges::any_of(ours, [address = reinterpret_cast<uintptr_t>(code)](auto range) {
    return range.first <= address && address < range.second;
  });
}

}  // namespace

/// A switch is several times cheaper if both threads are on one core, and if the one that is woken
/// does not displace its waker. New threads inherit both settings. Only speed depends on them.
struct Scheduler::OneCore {
  OneCore() {
    ::sched_getaffinity(0, sizeof allowed, &allowed);
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(::sched_getcpu(), &core);
    ::sched_setaffinity(0, sizeof core, &core);
    ::sched_setscheduler(0, SCHED_BATCH, &kNoPriority);
  }
  OneCore(const OneCore&) = delete;
  OneCore& operator=(const OneCore&) = delete;
  ~OneCore() {
    ::sched_setscheduler(0, SCHED_OTHER, &kNoPriority);
    ::sched_setaffinity(0, sizeof allowed, &allowed);
  }

  static constexpr sched_param kNoPriority{};
  cpu_set_t allowed = {};
};

struct Scheduler::Thread {
  explicit Thread(Scheduler& owner) : scheduler(owner), number(owner.threads_started_++) {
    ::sem_init(&may_run, 0, 0);
  }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { ::sem_destroy(&may_run); }

  void wait_until_chosen() {
    while (::sem_wait(&may_run) != 0) {
    }
  }

  Scheduler& scheduler;
  const uint64_t number;
  pthread_t handle = ::pthread_self();
  void* (*body)(void*) = nullptr;
  void* argument = nullptr;
  sem_t may_run = {};
  bool is_exiting = false;

  /// The thread can run once the clock has reached this.
  Time ready_at = {};
  /// What it waits on. A wake clears this.
  const void* address = nullptr;
  const char* awaited = "its start";
};

thread_local Scheduler::Thread* Scheduler::this_thread = nullptr;

Scheduler::Scheduler(uint64_t seed, const Preemption& preemption)
    : one_core_(std::make_unique<OneCore>()), preemption_(preemption), random_(seed) {
  is_our_code(nullptr);  // Its first call takes a lock, which must not come back to the scheduler.
  ::pthread_key_create(&exit_key_, &on_thread_exit);
  this_thread = threads_.emplace_back(std::make_unique<Thread>(*this)).get();
}

Scheduler::~Scheduler() {
  while (threads_.size() > 1) {
    wait_for_end_of(threads_.back()->handle);
  }
  this_thread = nullptr;
  ::pthread_key_delete(exit_key_);
}

Scheduler* Scheduler::current() {
  return this_thread != nullptr ? &this_thread->scheduler : nullptr;
}

bool Scheduler::wait(const void* address, const char* awaited, Time deadline) {
  Thread& self = *this_thread;
  self.address = address;
  self.awaited = awaited;
  self.ready_at = deadline;
  if (Thread& next = choose_next(); &next != &self) {
    ::sem_post(&next.may_run);
    self.wait_until_chosen();
  }
  return std::exchange(self.address, nullptr) != address;
}

void Scheduler::wake_one(const void* address) {
  candidates_.clear();
  for (const auto& thread : threads_) {
    if (thread->address == address) {
      candidates_.push_back(thread.get());
    }
  }
  if (!candidates_.empty()) {
    Thread& chosen = *candidates_[random_.below(std::ssize(candidates_))];
    chosen.address = nullptr;
    chosen.ready_at = now_;
  }
}

void Scheduler::wake_all(const void* address) {
  for (const auto& thread : threads_) {
    if (thread->address == address) {
      thread->address = nullptr;
      thread->ready_at = now_;
    }
  }
}

// A yield must take some time, or a thread that spins until a deadline would spin for ever.
void Scheduler::yield() {
  wait(nullptr, "its turn, in a spin", now_ + Time(1) + random_.up_to(preemption_.longest_yield));
}

void Scheduler::maybe_preempt(const void* code) {
  if (is_our_code(code) && random_.one_in(preemption_.one_in)) {
    const bool stalls = random_.one_in(preemption_.stall_one_in);
    wait(nullptr, "its turn", stalls ? now_ + random_.up_to(preemption_.longest_stall) : now_);
  }
}

int Scheduler::start_thread(CreateThread create, pthread_t* handle, void* (*body)(void*),
                            void* argument) {
  auto thread = std::make_unique<Thread>(*this);
  thread->body = body;
  thread->argument = argument;
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, kStackBytes);
  const int error = create(handle, &attributes, &run_thread, thread.get());
  ::pthread_attr_destroy(&attributes);
  if (error == 0) {
    thread->handle = *handle;
    threads_.push_back(std::move(thread));
  }
  return error;
}

void Scheduler::wait_for_end_of(pthread_t handle) {
  const auto found = std::ranges::find(threads_, handle, &Thread::handle);
  if (found != threads_.end()) {
    wait(found->get(), "the end of another thread");
  }
}

void* Scheduler::run_thread(void* thread) {
  Thread& self = *static_cast<Thread*>(thread);
  self.wait_until_chosen();
  this_thread = &self;
  ::pthread_setspecific(self.scheduler.exit_key_, &self);
  return self.body(self.argument);
}

// The destructors of a thread's own variables can lock and wait, so the thread stays under the
// scheduler until they are done. Setting the key again asks for another call after all of those.
void Scheduler::on_thread_exit(void* thread) {
  Thread& self = *static_cast<Thread*>(thread);
  Scheduler& scheduler = self.scheduler;
  if (!std::exchange(self.is_exiting, true)) {
    ::pthread_setspecific(scheduler.exit_key_, &self);
    return;
  }
  this_thread = nullptr;
  scheduler.wake_all(&self);
  std::erase_if(scheduler.threads_, [&](const auto& other) { return other.get() == thread; });
  ::sem_post(&scheduler.choose_next().may_run);
}

Scheduler::Thread& Scheduler::choose_next() {
  const Time first = (*std::ranges::min_element(threads_, {}, &Thread::ready_at))->ready_at;
  if (first == kNever) {
    abort_with("every thread waits, and none has a deadline");
  }
  if (++switches_ > kMostSwitches) {
    abort_with("the threads go on and on without an end");
  }
  now_ = std::max(now_, first);
  candidates_.clear();
  for (const auto& thread : threads_) {
    if (thread->ready_at <= now_) {
      candidates_.push_back(thread.get());
    }
  }
  Thread& next = *candidates_[random_.below(std::ssize(candidates_))];
  fold(fingerprint_, next.number);
  fold(fingerprint_, static_cast<uint64_t>(now_.count()));
  return next;
}

void Scheduler::abort_with(const char* reason) const {
  this_thread = nullptr;
  std::cerr << "The simulation hangs: " << reason << ".\n";
  for (const auto& thread : threads_) {
    std::array<char, 16> name{};
    ::pthread_getname_np(thread->handle, name.data(), name.size());
    std::cerr << "  thread " << thread->number << " (" << name.data() << ") waits for "
              << thread->awaited << (thread->ready_at == kNever ? "\n" : ", with a deadline\n");
  }
  std::abort();
}

}  // namespace tensorcall::test
