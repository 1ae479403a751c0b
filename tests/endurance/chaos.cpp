// The conductor of the chaos run. It makes one fault at a time, restarts what that cost, and waits
// until every worker does its jobs again.

#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/socket.h>

#include "endurance/chaos_board.h"
#include "endurance/endurance.h"
#include "support/cluster.h"
#include "support/files.h"

namespace tensorcall::test {
namespace chaos {
namespace {

constexpr int kFaultsBetweenRests = 10;
constexpr int kJobsBetweenFaults = 5;

class Conductor {
 public:
  explicit Conductor(const ChaosPlan& plan) : plan_(plan), random_(plan.seed) {}

  void run() {
    board_.era = 1;
    for (int worker = 0; worker < kWorkers; ++worker) {
      start(worker);
    }
    recover();
    std::vector<Fault> deck;
    std::map<std::string, int> made;
    for (int number = 1; number <= plan_.faults; ++number) {
      if (deck.empty()) {
        deck = shuffled_faults();
      }
      const Fault fault = deck.back();
      deck.pop_back();
      victim_ = static_cast<int>(random_() % kWorkers);
      other_ = (victim_ + 1 + static_cast<int>(random_() % (kWorkers - 1))) % kWorkers;
      std::cout << number << ": " << fault.name << " of " << name_of(victim_) << '\n';
      (this->*fault.make)();
      recover();
      ++made[fault.name];
      if (number % kFaultsBetweenRests == 0 || number == plan_.faults) {
        rest();
      }
    }
    disturb();
    for (int worker = 0; worker < kWorkers; ++worker) {
      dismiss(worker);
    }
    summarise(made);
  }

 private:
  struct Fault {
    const char* name;
    void (Conductor::*make)();
  };

  std::vector<Fault> shuffled_faults() {
    std::vector<Fault> faults{{"kill", &Conductor::kill},
                              {"double kill", &Conductor::kill_two},
                              {"freeze", &Conductor::freeze},
                              {"freeze and kill", &Conductor::freeze_and_kill},
                              {"short freeze", &Conductor::freeze_briefly},
                              {"leave", &Conductor::leave}};
    if (plan_.on_hosts) {
      faults.insert(faults.end(), {{"partition", &Conductor::isolate},
                                   {"partition from one peer", &Conductor::cut_pair},
                                   {"one-way partition", &Conductor::deafen},
                                   {"partition and kill", &Conductor::kill_unheard}});
    }
    // std::shuffle differs between standard libraries.
    for (size_t i = faults.size(); i > 1; --i) {
      std::swap(faults[i - 1], faults[random_() % i]);
    }
    return faults;
  }

  void kill() {
    disturb();
    processes_[victim_].reset();
    start(victim_);
  }

  void kill_two() {
    disturb();
    processes_[victim_].reset();
    processes_[other_].reset();
    start(victim_);
    start(other_);
  }

  void freeze() {
    disturb();
    processes_[victim_]->pause();
    await_dropped_by_all();
    processes_[victim_]->resume();
    replace_victim();
  }

  void freeze_and_kill() {
    disturb();
    processes_[victim_]->pause();
    await_dropped_by_all();
    processes_[victim_].reset();
    start(victim_);
  }

  /// This one must cost nothing.
  void freeze_briefly() {
    processes_[victim_]->pause();
    std::this_thread::sleep_for(std::chrono::milliseconds(plan_.heartbeat_timeout_ms / 4));
    processes_[victim_]->resume();
  }

  void leave() {
    disturb();
    dismiss(victim_);
    start(victim_);
  }

  void isolate() {
    drop_packets("iifname eth0 drop", "oifname eth0 drop");
    await_dropped_by_all();
    heal();
    replace_victim();
  }

  void deafen() {
    drop_packets("iifname eth0 drop", "");
    await_dropped_by_all();
    heal();
    replace_victim();
  }

  void cut_pair() {
    const std::string address = "192.0.2." + std::to_string(other_ + 1);
    drop_packets("ip saddr " + address + " drop", "ip daddr " + address + " drop");
    await("the two sides to drop each other", [&] {
      return !board_.slots[victim_].lists[other_] && !board_.slots[other_].lists[victim_];
    });
    await_jobs();
    heal();
    replace_victim();
  }

  /// As when a host restarts: nobody hears the connections close.
  void kill_unheard() {
    drop_packets("iifname eth0 drop", "oifname eth0 drop");
    processes_[victim_].reset();
    heal();
    start(victim_);
  }

  void drop_packets(const std::string& input_rule, const std::string& output_rule) {
    disturb();
    change_firewall("table inet chaos {\n chain in {\n type filter hook input priority 0;\n" +
                    input_rule + "\n}\n chain out {\n type filter hook output priority 0;\n" +
                    output_rule + "\n}\n}");
  }

  void heal() { change_firewall("delete table inet chaos"); }

  void change_firewall(const std::string& rules) const {
    const std::string command =
        "echo '" + rules + "' | ip netns exec host" + std::to_string(victim_) + " nft -f -";
    // NOLINTNEXTLINE(bugprone-command-processor, concurrency-mt-unsafe)
    expect(std::system(command.c_str()) == 0, "this failed: " + command);
  }

  /// A worker that has been cut off must go on ending its jobs, and be able to stop.
  void replace_victim() {
    await_jobs();
    dismiss(victim_);
    start(victim_);
  }

  void start(int worker) {
    Slot& slot = board_.slots[worker];
    ++slot.life;
    slot.order = Order::Work;
    std::ranges::fill(slot.reached, 0);
    processes_[worker].emplace(
        run_worker,
        Process::Arguments{std::to_string(memory_.get()), std::to_string(worker),
                           std::to_string(plan_.seed),
                           plan_.on_hosts ? file_.init_method() : port_.init_method(),
                           std::to_string(plan_.heartbeat_timeout_ms),
                           plan_.on_hosts ? "/run/netns/host" + std::to_string(worker) : ""});
  }

  void dismiss(int worker) {
    board_.slots[worker].order = Order::Leave;
    const int code = processes_[worker]->wait();
    expect(code == 0, name_of(worker) + " left with code " + std::to_string(code));
    processes_[worker].reset();
  }

  void disturb() { board_.era |= 1; }

  void recover() {
    await("every worker to reach every other", [&] {
      return std::ranges::all_of(board_.slots, [&](const Slot& slot) {
        return std::ranges::equal(slot.reached, board_.slots, {}, &load,
                                  [](const Slot& peer) { return peer.life.load(); });
      });
    });
    board_.era += board_.era % 2;
    await_jobs();
  }

  void rest() {
    for (Slot& slot : board_.slots) {
      slot.order = Order::Rest;
    }
    await("the jobs to end", [&] {
      return std::ranges::all_of(board_.slots,
                                 [](const Slot& slot) { return slot.resting_threads == kThreads; });
    });
    for (int worker = 0; worker < kWorkers; ++worker) {
      const Slot& slot = board_.slots[worker];
      await("the counters of " + name_of(worker) + " to return to zero",
            [&, stale = slot.reports + 1] { return slot.reports > stale && slot.leftovers == 0; });
      most_threads_ = std::max(most_threads_, load(slot.threads));
      most_descriptors_ = std::max(most_descriptors_, load(slot.descriptors));
    }
    for (Slot& slot : board_.slots) {
      slot.order = Order::Work;
    }
    await_jobs();
  }

  void await_dropped_by_all() {
    for (int worker = 0; worker < kWorkers; ++worker) {
      await(name_of(worker) + " to drop " + name_of(victim_),
            [&] { return worker == victim_ || !board_.slots[worker].lists[victim_]; });
    }
  }

  void await_jobs() {
    std::vector<std::pair<const Counter*, int64_t>> goals;
    for (const Slot& slot : board_.slots) {
      for (const Counter& jobs : slot.jobs) {
        goals.emplace_back(&jobs, jobs + kJobsBetweenFaults);
      }
    }
    await("every thread to end more jobs", [&] {
      return std::ranges::all_of(goals,
                                 [](const auto& goal) { return *goal.first >= goal.second; });
    });
  }

  template <class F>
  void await(const std::string& what, F condition) {
    const bool came = eventually([&] {
      check_that_none_has_ended();
      return condition();
    });
    expect(came, "waited in vain for " + what + describe_board());
  }

  std::string describe_board() const {
    std::string text;
    for (int worker = 0; worker < kWorkers; ++worker) {
      const Slot& slot = board_.slots[worker];
      text += "\n" + name_of(worker) + " in life " + std::to_string(slot.life) + " has reached";
      for (int peer = 0; peer < kWorkers; ++peer) {
        text += " " + std::to_string(slot.reached[peer]) + (slot.lists[peer] ? "" : " (unlisted)");
      }
    }
    return text;
  }

  void check_that_none_has_ended() {
    for (int worker = 0; worker < kWorkers; ++worker) {
      if (auto& process = processes_[worker]) {
        siginfo_t ended{};
        ::waitid(P_PID, static_cast<id_t>(process->id()), &ended, WEXITED | WNOHANG | WNOWAIT);
        if (ended.si_pid != 0) {
          expect(false, name_of(worker) + " ended with code " + std::to_string(process->wait()));
        }
      }
    }
  }

  void summarise(const std::map<std::string, int>& made) const {
    std::cout << plan_.faults << " faults in " << (std::chrono::steady_clock::now() - start_) / 1s
              << " s, with no hang, abort or wrong result.\n";
    for (const auto& [name, count] : made) {
      std::cout << "  " << name << ": " << count << '\n';
    }
    for (size_t job = 0; job < kJobNames.size(); ++job) {
      std::cout << kJobNames[job] << " checked: " << board_.succeeded[job] << '\n';
      expect(board_.succeeded[job] > 0, "a kind of job never succeeded");
    }
    std::cout << "jobs that a fault failed: " << board_.failed_in_a_fault
              << "\nAt each rest the counters were zero, and no worker had more than "
              << most_threads_ << " threads or " << most_descriptors_ << " descriptors.\n";
  }

  static int64_t load(const Counter& counter) { return counter; }

  static detail::Descriptor board_memory() {
    detail::Descriptor memory(detail::check_call(::memfd_create("board", 0), "make the board"));
    detail::check_call(::ftruncate(memory.get(), sizeof(Board)), "size the board");
    return memory;
  }

  const ChaosPlan plan_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::mt19937_64 random_;
  const detail::Descriptor memory_ = board_memory();
  Board& board_ = map_board(memory_.get());
  const FreePort port_;
  const ScratchFile file_;
  std::array<std::optional<Process>, kWorkers> processes_;
  int victim_ = 0;
  int other_ = 0;
  int64_t most_threads_ = 0;
  int64_t most_descriptors_ = 0;
};

}  // namespace
}  // namespace chaos

void run_chaos(const ChaosPlan& plan) {
  // Otherwise "host0" could be a namespace of somebody else's.
  expect(!plan.on_hosts || detail::env_string("TENSORCALL_INSIDE_NAMESPACES"),
         "--on-hosts is for tests/endurance/on_hosts.sh, which makes the hosts");
  chaos::Conductor(plan).run();
}

}  // namespace tensorcall::test
