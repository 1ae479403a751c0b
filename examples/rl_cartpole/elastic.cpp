// The run of --elastic. Compare it with main.cpp: the agent looks at who is there before each
// episode, and an observer's death costs only that observer's part of it.

#include "rl_cartpole/elastic.h"

#include <algorithm>
#include <list>
#include <memory>
#include <semaphore>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/invitation.h"
#include "common/report.h"
#include "common/text.h"
#include "rl_cartpole/progress.h"
#include "rl_cartpole/roles.h"

namespace cartpole {
namespace {

constexpr std::string_view kAgentName = "agent";

class Crew {
 public:
  Crew(const Flags& flags, rpc::RRef<Agent> agent, Progress& progress)
      : flags_(flags), agent_(std::move(agent)), progress_(progress) {}

  bool empty() const { return members_.empty(); }

  /// Makes an Observer on each worker that has none.
  void recruit() {
    for (const rpc::WorkerInfo& worker : rpc::get_workers()) {
      if (worker.name == kAgentName ||
          std::ranges::count(members_, worker.name, &Member::name) > 0) {
        continue;
      }
      const int id = next_id_++;
      try {
        auto observer = rpc::remote<Observer>(worker.name, id, flags_.seed, flags_.batch);
        members_.push_back({worker.name, id, std::move(observer)});
      } catch (const rpc::PeerLostError&) {
        continue;
      }
      agent_.with_local([&](Agent& local) { local.add_observer(id); });
      announce(worker.name + " joined");
    }
  }

  /// Returns when each observer has finished its episode or is gone.
  void run_episode() {
    std::vector<rpc::Future<bool>> episodes;
    for (const Member& member : members_) {
      episodes.push_back(play(member));
    }
    auto member = members_.begin();
    for (const bool finished : rpc::wait_all(episodes)) {
      if (finished) {
        ++member;
      } else {
        const std::string name = member->name;
        member = members_.erase(member);
        announce(name + " was lost");
      }
    }
  }

 private:
  struct Member {
    std::string name;
    int id;
    rpc::RRef<Observer> observer;
  };

  /// Whether the observer lived to the end of its episode.
  rpc::Future<bool> play(Member member) const {
    const rpc::RRef<Agent> agent = agent_;
    try {
      // Heartbeats bound the wait for one that is frozen.
      co_await member.observer.with_timeout({}).rpc_async<&Observer::run_episode>(agent);
      co_return true;
    } catch (const rpc::PeerLostError&) {
      // At once, so that no batch waits for it.
      agent.with_local([&](Agent& local) { local.drop_observer(member.id); });
      co_return false;
    }
  }

  void announce(const std::string& change) {
    progress_.note(change + ", which makes " + examples::counted(members_.size(), "observer"));
  }

  const Flags& flags_;
  const rpc::RRef<Agent> agent_;
  Progress& progress_;
  std::list<Member> members_;
  int next_id_ = 0;
};

bool train_with_whoever_comes(const Flags& flags, std::counting_semaphore<>& arrivals) {
  const rpc::RRef<Agent> agent = rpc::make_rref(std::make_shared<Agent>(flags));
  Progress progress(flags);
  const examples::Invitation invitation;
  progress.note("To add an observer: " + invitation.command({"--join"}));

  Crew crew(flags, agent, progress);
  while (!progress.finished()) {
    for (crew.recruit(); crew.empty(); crew.recruit()) {
      arrivals.acquire();
    }
    crew.run_episode();
    if (!crew.empty()) {
      progress.record(agent.with_local(&Agent::finish_episode));
    }
  }

  agent.with_local(&Agent::save_if_asked);
  progress.report();
  return progress.solved();
}

void leave(rpc::Agent& worker, const std::string& name, const Flags& flags) {
  worker.shutdown();  // In a dynamic group this waits for nobody.
  examples::report_traffic(flags, name, worker);
}

}  // namespace

bool lead_elastic_run(const Flags& flags, const rpc::Registry& registry) {
  std::counting_semaphore<> arrivals(0);
  rpc::Options options;
  options.dynamic = true;
  options.on_join = [&](const rpc::WorkerInfo&) { arrivals.release(); };

  const std::string name(kAgentName);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  const bool solved = train_with_whoever_comes(flags, arrivals);
  leave(worker, name, flags);
  return solved;
}

void join_elastic_run(const Flags& flags, const rpc::Registry& registry) {
  const rpc::Promise<rpc::PeerLoss> agent_gone;
  rpc::Options options;
  options.dynamic = true;
  options.on_loss = [&](const rpc::PeerLoss& loss) {
    if (loss.worker.name == kAgentName && !agent_gone.get_future().done()) {
      agent_gone.set_value(loss);
    }
  };

  const std::string name = examples::unique_name("observer");
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  if (flags.join) {
    examples::Console().print(name + " waits for the agent to give it episodes");
  }
  const rpc::PeerLoss loss = agent_gone.get_future().get();
  leave(worker, name, flags);
  if (!loss.graceful) {
    throw std::runtime_error(name + " lost the agent: " + loss.cause);
  }
}

}  // namespace cartpole
