// A worker of the chaos run. It checks each result, and exits with 1 at the first that is wrong, at
// a timeout, and at any error while there is no fault.

#include <deque>
#include <fcntl.h>
#include <iostream>
#include <random>
#include <sched.h>
#include <sys/mman.h>

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/rpc/rpc.h>

#include "endurance/chaos_board.h"
#include "endurance/endurance.h"

namespace tensorcall::test::chaos {
namespace {

/// Far above the heartbeat timeout, so that a call which meets it has hung.
constexpr auto kHangTime = 20s;
constexpr auto kPauseBetweenJobs = 15ms;
constexpr size_t kKeptReferences = 8;
constexpr int64_t kLargeElements = 40'000;

int64_t own_life = 0;
Counter live_cells;

int64_t life() {
  return own_life;
}

at::Tensor scaled(const at::Tensor& x, int64_t factor) {
  return x * factor;
}

at::Tensor scaled_at(const std::string& worker, const at::Tensor& x, int64_t factor) {
  return rpc_sync<&scaled>(worker, x, factor) + x;
}

/// Takes long enough for faults to find it running.
int64_t slow_negation(int64_t value) {
  std::this_thread::sleep_for(std::chrono::milliseconds(value % 16));
  return -value;
}

class Cell {
 public:
  explicit Cell(int64_t value) : value_(value) { ++live_cells; }
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell() { --live_cells; }

  int64_t add(int64_t amount) { return value_ += amount; }
  int64_t owners_life() const { return own_life; }

 private:
  int64_t value_;
};

RRef<Cell> add_and_pass_on(const RRef<Cell>& cell, std::vector<std::string> route) {
  cell.rpc_sync<&Cell::add>(1);
  if (route.empty()) {
    return cell;
  }
  const std::string next = route.back();
  route.pop_back();
  return rpc_sync<&add_and_pass_on>(next, cell, route);
}

/// Whether a lost or not yet known peer can lead to this error, here or in a nested call.
bool is_due_to_a_fault(const Error& error) {
  if (const auto* remote = dynamic_cast<const RemoteError*>(&error)) {
    const auto mentions = [&](const char* type) {
      return std::string_view(remote->what()).find(type) != std::string_view::npos;
    };
    return mentions("tensorcall::PeerLostError") || mentions("tensorcall::UsageError") ||
           mentions("tensorcall::CancelledError");
  }
  return dynamic_cast<const PeerLostError*>(&error) != nullptr ||
         dynamic_cast<const UsageError*>(&error) != nullptr ||
         dynamic_cast<const CancelledError*>(&error) != nullptr;
}

/// One thread's stream of jobs.
class Labourer {
 public:
  Labourer(Board& board, int worker, int thread, uint64_t seed)
      : board_(board), slot_(board.slots[worker]), thread_(thread), random_(seed) {}

  void run() {
    while (slot_.order != Order::Leave) {
      if (slot_.order == Order::Rest) {
        rest();
        continue;
      }
      for (int peer = 0; peer < kWorkers; ++peer) {
        if (slot_.reached[peer] != board_.slots[peer].life) {
          attempt("greeting", [&] { slot_.reached[peer] = rpc_sync<&life>(name_of(peer)); });
        }
      }
      const auto job = static_cast<size_t>(below(kJobNames.size()));
      if (attempt(kJobNames[job], [&] { perform(static_cast<Job>(job)); })) {
        ++board_.succeeded[job];
      } else {
        ++board_.failed_in_a_fault;
      }
      ++slot_.jobs[thread_];
      std::this_thread::sleep_for(kPauseBetweenJobs);
    }
  }

 private:
  struct Kept {
    RRef<Cell> cell;
    int owner;
    int64_t owners_life;
    int64_t value;
  };

  void rest() {
    kept_.clear();
    ++slot_.resting_threads;
    while (slot_.order == Order::Rest) {
      std::this_thread::sleep_for(10ms);
    }
    --slot_.resting_threads;
  }

  template <class F>
  bool attempt(const std::string& what, F action) {
    era_ = board_.era;
    try {
      action();
      return true;
    } catch (const Error& error) {
      expect(!undisturbed(), what + " failed with no fault: " + error.what());
      expect(is_due_to_a_fault(error), what + " hung, or failed oddly: " + error.what());
      return false;
    }
  }

  bool undisturbed() const { return era_ % 2 == 0 && era_ == board_.era; }
  int64_t below(uint64_t bound) { return static_cast<int64_t>(random_() % bound); }
  std::string anyone() { return name_of(static_cast<int>(below(kWorkers))); }
  /// Whole numbers, so that the arithmetic is exact.
  at::Tensor numbers(int64_t size) { return at::arange(size, at::kDouble) + below(1000); }

  void perform(Job job) {
    switch (job) {
      case Job::SmallCall:
        return call_several();
      case Job::LargeCall: {
        const at::Tensor x = numbers(kLargeElements + below(kLargeElements));
        return expect(rpc_sync<&scaled>(anyone(), x, 3).equal(x * 3), "a large result is wrong");
      }
      case Job::NestedCall: {
        const at::Tensor x = numbers(8);
        return expect(rpc_sync<&scaled_at>(anyone(), anyone(), x, 2).equal(x * 3),
                      "a nested result is wrong");
      }
      case Job::PassReference:
        return pass_reference();
      case Job::KeepReference:
        return keep_reference();
      case Job::Backward:
        return run_backward();
    }
  }

  void call_several() {
    const int64_t first = below(1'000'000);
    std::vector<Future<int64_t>> results;
    results.reserve(kWorkers);
    for (int64_t i = 0; i < kWorkers; ++i) {
      results.push_back(rpc_async<&slow_negation>(anyone(), first + i));
    }
    for (int64_t i = 0; i < kWorkers; ++i) {
      expect(results[i].get() == -(first + i), "a small result is wrong");
    }
  }

  /// The reference is sent on before its value exists, and comes back as another copy.
  void pass_reference() {
    const int64_t value = below(1'000'000);
    const RRef<Cell> cell = rpc_sync<&add_and_pass_on>(anyone(), remote<Cell>(anyone(), value),
                                                       std::vector{anyone(), anyone()});
    expect(cell.rpc_sync<&Cell::add>(0) == value + 3, "a passed reference's value is wrong");
  }

  /// References that are held across faults work for just as long as their owners live.
  void keep_reference() {
    if (kept_.size() < kKeptReferences) {
      const auto owner = static_cast<int>(below(kWorkers));
      const int64_t value = below(1'000'000);
      const RRef<Cell> cell = remote<Cell>(name_of(owner), value);
      kept_.push_back({cell, owner, cell.rpc_sync<&Cell::owners_life>(), value});
      return;
    }
    const Kept kept = std::move(kept_.front());
    kept_.pop_front();
    const auto owner_is_gone = [&] { return board_.slots[kept.owner].life != kept.owners_life; };
    const bool was_gone = owner_is_gone();
    try {
      expect(kept.cell.rpc_sync<&Cell::add>(0) == kept.value, "a kept reference's value is wrong");
      expect(!was_gone, "a reference outlived its owner");
    } catch (const PeerLostError&) {
      if (!owner_is_gone()) {
        throw;
      }
    }
  }

  void run_backward() {
    const at::Tensor x = numbers(below(4) == 0 ? kLargeElements : 8).requires_grad_();
    const autograd::Context context;
    const at::Tensor twice = rpc_sync<&scaled>(anyone(), x, 2);
    const at::Tensor eightfold = rpc_sync<&scaled_at>(anyone(), anyone(), twice, 3);
    const at::Tensor fivefold = remote<&scaled>(anyone(), x, 5).to_here();
    context.backward({(eightfold * fivefold).sum()});
    const at::Tensor gradient = autograd::gradient(context.id(), x);
    expect(gradient.defined() && gradient.equal(x.detach() * 80), "a gradient is wrong");
  }

  Board& board_;
  Slot& slot_;
  const int thread_;
  std::mt19937_64 random_;
  std::deque<Kept> kept_;
  int64_t era_ = 0;
};

void report(const Agent& agent, Slot& slot) {
  const std::vector<WorkerInfo> members = agent.get_workers();
  for (int peer = 0; peer < kWorkers; ++peer) {
    slot.lists[peer] = std::ranges::count(members, name_of(peer), &WorkerInfo::name) != 0;
  }
  if (slot.order == Order::Rest) {
    const Stats stats = agent.stats();
    slot.leftovers = live_cells + static_cast<int64_t>(stats.pending_calls + stats.owned_rrefs +
                                                       stats.held_rrefs + stats.autograd_contexts);
    const Usage usage = own_usage();
    slot.threads = usage.threads;
    slot.descriptors = usage.descriptors;
    ++slot.reports;
  }
}

}  // namespace

Board& map_board(int descriptor) {
  void* memory = ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  expect(memory != MAP_FAILED, "cannot map the board");
  return *static_cast<Board*>(memory);
}

int run_worker(const Process::Arguments& arguments) {
  Board& board = map_board(std::stoi(arguments[0]));
  const int worker = std::stoi(arguments[1]);
  Slot& slot = board.slots[worker];
  own_life = slot.life;
  Options options;
  options.dynamic = true;
  options.init_method = arguments[3];
  options.heartbeat_timeout = std::chrono::milliseconds(std::stoi(arguments[4]));
  options.rpc_timeout = kHangTime;
  options.startup_timeout = kHangTime;
  if (const std::string& host = arguments[5]; !host.empty()) {
    const detail::Descriptor space(::open(host.c_str(), O_RDONLY));
    detail::check_call(::setns(space.get(), CLONE_NEWNET), "enter the network namespace");
    options.network_interface = "eth0";
  }
  at::set_num_threads(1);

  Registry registry;
  registry.add<&life, &scaled, &scaled_at, &slow_negation, &add_and_pass_on, &Cell::add,
               &Cell::owners_life>();
  registry.add_constructor<Cell, int64_t>();
  Agent agent = init_rpc(name_of(worker), registry, options);

  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    const uint64_t seed =
        std::stoull(arguments[2]) * 1'000'000 + (own_life * kWorkers + worker) * kThreads + thread;
    threads.emplace_back([&, thread, seed] {
      try {
        Labourer(board, worker, thread, seed).run();
      } catch (const std::exception& error) {
        std::cerr << name_of(worker) + ": " + error.what() + "\n";
        std::_Exit(1);
      }
    });
  }
  while (slot.order != Order::Leave) {
    report(agent, slot);
    std::this_thread::sleep_for(10ms);
  }
  threads.clear();
  agent.shutdown(kHangTime);
  return 0;
}

}  // namespace tensorcall::test::chaos
