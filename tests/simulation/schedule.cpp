#include "simulation/schedule.h"

#include <array>
#include <thread>

#include "support/threads.h"

namespace tensorcall::test {
namespace {

Schedule* running_schedule = nullptr;

constexpr std::array<std::string_view, 8> kEndNames{
    "a value",        "RemoteError",   "TimeoutError", "OverloadedError",
    "CancelledError", "PeerLostError", "UsageError",   "another error"};

std::string name_of(End end) {
  return std::string(kEndNames.at(static_cast<size_t>(end)));
}

End end_of_type(std::string_view type) {
  const auto* name =
      std::ranges::find_if(kEndNames, [&](std::string_view end) { return type.ends_with(end); });
  return name == kEndNames.end() ? End::Thrown : static_cast<End>(name - kEndNames.begin());
}

Preemption draw_preemption(Random& random, Duration delay) {
  return {.one_in = random.among({0, 4, 16, 64}),
          .stall_one_in = random.among({0, 0, 4, 32}),
          .longest_stall = 2 * delay,
          .longest_yield = random.among<Duration>({100us, 400us, 2ms})};
}

}  // namespace

Outcome attempt(const std::function<void()>& operation) {
  try {
    operation();
    return {};
  } catch (const RemoteError& error) {
    return {End::Thrown, end_of_type(error.root_cause().type), error.what()};
  } catch (const std::exception& error) {
    const End end = end_of_type(c10::demangle(typeid(error).name()));
    return {end == End::Thrown ? End::Other : end, end, error.what()};
  }
}

Schedule& schedule() {
  return *running_schedule;
}

Schedule::Schedule(uint64_t seed)
    : Random(seed),
      size_(among({2, 3, 3, 4})),
      delay_(among<Duration>({30us, 500us, 4ms})),
      keeps_small_in_order_(one_in(3)),
      preemption_(draw_preemption(*this, delay_)) {
  running_schedule = this;
  set_log_sink([this](const LogRecord& record) {
    check(record.level < LogLevel::Warning, record.worker + " warned: " + record.text);
  });
}

Schedule::~Schedule() {
  faults_ = {};
  cluster_.reset();
  set_log_sink(nullptr);
  running_schedule = nullptr;
}

void Schedule::start(const SimulatedCluster::Configure& configure) {
  const auto configure_all = [&](Setup& worker) {
    worker.options.rpc_timeout = 0s;
    worker.options.num_worker_threads = among({1, 2, 4});
    worker.options.on_loss = [this, rank = worker.rank](const PeerLoss& loss) {
      check(has_losses(), "worker" + std::to_string(rank) + " has lost nobody, yet " + loss.cause);
    };
    configure(worker);
  };
  cluster_.emplace(size_, configure_all, next(), preemption_);
  cluster_->network().set_latency([this](const Network::Message& message) {
    if (!message.blobs.empty()) {
      return delays(3);
    }
    return keeps_small_in_order_ ? delay_ / 2 : delays(one_in(16) ? 10 : 1);
  });
}

void Schedule::start_faults() {
  faults_ = std::async(std::launch::async, [this] {
    const int losses = among({0, 0, 0, 1, 1, 2});
    if (one_in(4)) {
      pause_some_messages();
    }
    for (int i = 0; i < losses; ++i) {
      sleep(among({2, 8, 24}));
      lose_something();
    }
  });
}

// The longer pauses outlast the delay after which protocols send their messages again.
void Schedule::pause_some_messages() {
  sleep(4);
  const int sender = any_rank();
  const int receiver = any_rank();
  trace("the network pauses");
  cluster_->network().pause([=](int from, int to, const Network::Message& /*message*/) {
    return to == receiver && (from == sender || sender == receiver);
  });
  std::this_thread::sleep_for(one_in(4) ? up_to(1s) : delays(10));
  trace("the network resumes");
  cluster_->network().resume();
}

void Schedule::lose_something() {
  const int a = any_rank();
  const int b = one_in(2) ? a : any_rank();
  if (a != b) {
    trace("worker" + std::to_string(a) + " is cut from worker" + std::to_string(b));
    reach("a cut link");
    cuts_.insert(std::minmax(a, b));
    cluster_->network().cut(a, b);
    return;
  }
  trace("worker" + std::to_string(a) + " dies");
  reach("a dead worker");
  for (int rank = 0; rank < size_; ++rank) {
    cuts_.insert(std::minmax(a, rank));
  }
  cluster_->kill(a);
}

void Schedule::run_clients(int threads, const std::function<void(Agent&, int)>& client) {
  in_parallel(threads * size_, [&](int index) {
    const int rank = index % size_;
    const Outcome outcome = attempt([&] { client((*this)[rank], rank); });
    check(outcome.end == End::Value, "a client failed: " + outcome.text);
  });
}

void Schedule::settle() {
  if (faults_.valid()) {
    faults_.get();
  }
  std::this_thread::sleep_for(10s);
  trace("the group has settled");
}

void Schedule::stop(const std::function<void()>& on_stopped) {
  int asked = 0;
  run_clients(1, [&](Agent& agent, int rank) {
    sleep(6);
    ++asked;
    trace("worker" + std::to_string(rank) + " asks to stop");
    const Outcome outcome = attempt([&] { agent.shutdown(); });
    check_end(outcome, {End::Value});
    check(has_losses() || asked == size_, "no worker stops before all have asked to");
    check(agent.stats().live_threads == 0, "a stopped worker has no threads");
    if (outcome.end == End::Value && !is_dead(rank) && on_stopped) {
      on_stopped();
    }
  });
  if (faults_.valid()) {
    faults_.get();
  }
}

void Schedule::sleep(int most_delays) {
  std::this_thread::sleep_for(delays(most_delays));
}

void Schedule::check(bool holds, std::string_view invariant) {
  if (!holds) {
    trace("VIOLATED: " + violations_.emplace_back(invariant));
  }
}

void Schedule::check_end(const Outcome& outcome, const std::set<End>& allowed,
                         bool is_hit_by_loss) {
  // The calls of a worker that dies are cancelled, and it refuses new ones.
  const bool is_of_loss = outcome.root == End::Lost || outcome.root == End::Cancelled ||
                          (outcome.root == End::Misuse && outcome.mentions("has stopped"));
  reach(name_of(outcome.end));
  if (!allowed.contains(outcome.end) && !(is_hit_by_loss && is_of_loss)) {
    check(false, "an operation must not end with " + name_of(outcome.end) + ": " + outcome.text);
  }
}

void Schedule::check_nothing_is_left() {
  for (int rank = 0; rank < size_; ++rank) {
    const Stats stats = (*this)[rank].stats();
    const std::string worker = stats.worker.name;
    check(stats.pending_calls == 0, worker + " has no pending call");
    check(stats.oldest_calls.empty(), worker + " has no call in flight");
    check(stats.owned_rrefs == 0, worker + " owns no value");
    check(stats.held_rrefs == 0, worker + " holds no reference");
    check(stats.autograd_contexts == 0, worker + " has no context");
    check(stats.busy_threads == 0 && stats.queued_tasks == 0, worker + " has no task");
  }
}

void Schedule::reach(const std::string& name) {
  reached_.insert(name);
}

}  // namespace tensorcall::test
