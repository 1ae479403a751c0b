// Reinforcement learning across processes. One agent holds the policy. Each observer runs its own
// CartPole, asks the agent what to do at every step, and in the end tells it what came of that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <c10/core/GradMode.h>

#include <tensorcall/agent/batcher.h>
#include <tensorcall/rpc/rpc.h>

#include "rl_cartpole/environment.h"
#include "rl_cartpole/flags.h"
#include "rl_cartpole/random_streams.h"
#include "rl_cartpole/reinforce.h"
#include "rl_cartpole/split_policy.h"

namespace cartpole {

namespace rpc = tensorcall;

// An object behind an RRef runs one method at a time, so only a batch, which takes no turn, gives
// it anything to guard.
class Agent {
 public:
  explicit Agent(Flags flags)
      : flags_(std::move(flags)),
        policy_(flags_.split_policy ? make_split_policy(1, flags_.output_rank(), flags_.devices)
                                    : make_local_policy(flags_.devices.of(0))),
        reinforce_(flags_.gamma) {}

  std::int64_t select_action(int observer, const at::Tensor& state) {
    return players_.at(observer)->act(state, logits(state));
  }

  // The method of --batch. At `co_await` it lets the other observers' calls in, and goes on when
  // all their states have been through the policy together.
  rpc::Future<std::int64_t> select_action_in_batch(int observer, at::Tensor state) {
    const std::shared_ptr<Player> player = players_.at(observer);
    const at::Tensor own_logits = co_await batcher_(state);
    co_return player->act(state, own_logits);
  }

  void report_rewards(int observer, std::vector<double> rewards, bool truncated) {
    Player& player = *players_.at(observer);
    player.trajectory.rewards = std::move(rewards);
    player.trajectory.truncated = truncated;
    player.playing = false;
    resize_batches();
  }

  // The rest is not for peers.

  void add_observer(int observer) {
    players_[observer] =
        std::make_shared<Player>(random_stream(flags_.seed, observer, Draws::Actions));
    resize_batches();
  }

  /// Forgets an observer, and its part of this episode.
  void drop_observer(int observer) {
    players_.erase(observer);
    resize_batches();
  }

  Episode finish_episode() {
    std::vector<Trajectory> trajectories;
    for (const auto& [observer, player] : players_) {
      trajectories.push_back(std::exchange(player->trajectory, {}));
      player->playing = true;
    }
    resize_batches();
    const std::scoped_lock lock(policy_mutex_);
    Episode episode = reinforce_.learn(*policy_, trajectories);
    episode.batches = std::exchange(batches_, 0);
    return episode;
  }

  void save_if_asked() {
    if (flags_.save) {
      policy_->save(*flags_.save);
    }
  }

 private:
  at::Tensor logits(const at::Tensor& states) {
    const c10::AutoGradMode graph(flags_.graph_per_step);
    return policy_->logits(states);
  }

  at::Tensor run_batch(const at::Tensor& states) {
    const std::scoped_lock lock(policy_mutex_);  // A lost observer's call can outlast its episode.
    ++batches_;
    return logits(states);
  }

  // A batch waits only for the observers that are still playing.
  void resize_batches() {
    const auto is_playing = [](const auto& entry) { return entry.second->playing; };
    batcher_.set_max_size(std::max<std::int64_t>(std::ranges::count_if(players_, is_playing), 1));
  }

  const Flags flags_;
  std::mutex policy_mutex_;
  std::unique_ptr<Policy> policy_;
  std::uint64_t batches_ = 0;
  Reinforce reinforce_;
  std::map<int, std::shared_ptr<Player>> players_;
  rpc::Batcher<at::Tensor(at::Tensor)> batcher_{
      {.max_delay = std::chrono::milliseconds(5)},
      [this](const at::Tensor& states) { return run_batch(states); }};
};

class Observer {
 public:
  Observer(int id, std::uint32_t seed, bool batch)
      : id_(id), batch_(batch), random_(random_stream(seed, id, Draws::StartStates)) {}

  void run_episode(const rpc::RRef<Agent>& agent) {
    Environment environment(random_);
    Outcome outcome;
    std::vector<double> rewards;
    while (!outcome.terminated && !outcome.truncated) {
      const at::Tensor state = environment.observe();
      outcome = environment.step(batch_ ? agent.rpc_sync<&Agent::select_action_in_batch>(id_, state)
                                        : agent.rpc_sync<&Agent::select_action>(id_, state));
      rewards.push_back(outcome.reward);
    }
    agent.rpc_sync<&Agent::report_rewards>(id_, rewards, outcome.truncated);
  }

 private:
  int id_;
  bool batch_;
  std::mt19937 random_;
};

}  // namespace cartpole
