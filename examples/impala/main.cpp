// Actors play a MuJoCo robot and push rollouts into the learner's queue. The learner trains on
// them, and broadcasts its weights. The group is dynamic, so anybody may die and be replaced.
//
// learner.py is the same learner in Python, for the same actors.

#include <atomic>
#include <chrono>
#include <filesystem>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/launch/launch.h>
#include <tensorcall/rpc/rpc.h>

#include "common/console.h"
#include "common/invitation.h"
#include "common/report.h"
#include "common/start.h"
#include "impala/flags.h"
#include "impala/player.h"
#include "impala/ppo.h"
#include "impala/progress.h"
#include "impala/tensor_file.h"

namespace rpc = tensorcall;

namespace impala {
namespace {

using namespace std::chrono_literals;

// The learner serves this. It gives an actor its first weights, or throws if their tasks differ.
constexpr rpc::Function<"impala.enlist", Weights(Task)> enlist;
// Every actor serves these.
constexpr rpc::Function<"impala.task", Task()> get_task;
constexpr rpc::Function<"impala.load", void(Weights)> load;
constexpr rpc::Function<"impala.test", double(Weights)> test;
constexpr rpc::Function<"impala.stop", void()> stop;

constexpr const char* kLearner = "learner";
constexpr const char* kQueue = "rollouts";
constexpr rpc::Duration kUnlimited{};

// Passes weights between a worker's main thread and its handlers. Nobody changes the tensors.
class LatestWeights {
 public:
  void set(Weights weights) {
    const std::lock_guard lock(mutex_);
    weights_ = std::move(weights);
  }
  Weights get() const {
    const std::lock_guard lock(mutex_);
    return weights_;
  }

 private:
  mutable std::mutex mutex_;
  Weights weights_;
};

void run_actor(const Flags& flags, rpc::Options options) {
  const Model model(flags.model);
  LatestWeights weights;
  std::atomic<bool> stopped = false;
  rpc::Registry registry;
  registry.add<get_task>([&] { return model.task(); });
  registry.add<load>([&](Weights fresh) { weights.set(std::move(fresh)); });
  registry.add<test>([&](const Weights& tested) { return score_without_noise(model, tested); });
  registry.add<stop>([&] { stopped = true; });

  const std::string name = examples::unique_name("actor");
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  examples::seed_for_rank(flags.seed, rpc::get_worker_info().rank);
  if (flags.join) {
    examples::Console().print(name + " waits for a learner");
  }

  while (!stopped) {
    bool enlisted = false;
    try {
      // The timeout is for a learner that says `stop` before it is found.
      const auto rollouts = rpc::lookup<rpc::Queue<Rollout>>(kQueue, 1s);
      weights.set(rpc::rpc_sync<enlist>(rollouts.owner(), model.task()));
      enlisted = true;
      for (Player player(model); !stopped;) {
        // A full queue holds the actor back. Heartbeats bound the wait for a frozen learner.
        rollouts.push(player.play(weights.get()), kUnlimited);
      }
    } catch (const rpc::TimeoutError&) {
      continue;
    } catch (const rpc::PeerLostError&) {
      if (enlisted && !stopped) {
        examples::Console().print(name + " lost the learner, and waits for another");
      }
    } catch (const rpc::QueueClosedError&) {
      break;
    }
  }
  worker.shutdown();  // In a dynamic group this waits for nobody.
  examples::report_traffic(flags, name, worker);
}

std::vector<rpc::WorkerInfo> actors() {
  std::vector<rpc::WorkerInfo> workers = rpc::get_workers();
  std::erase(workers, rpc::get_worker_info());
  return workers;
}

// A policy can come to depend on the noise with which it explores. So it must also reach the target
// without that noise, as it will be used. A test that is missed is made up for after the next
// update.
void ask_for_test(const Weights& weights, Progress& progress) {
  try {
    if (const std::vector<rpc::WorkerInfo> testers = actors(); !testers.empty()) {
      progress.record_test(rpc::rpc_sync<test>({testers.front(), kUnlimited}, weights));
    }
  } catch (const rpc::Error& error) {
    progress.note("A test was missed: " + rpc::printable(error.what()));
  }
}

void save_checkpoint(const std::filesystem::path& path, const Trainer& trainer,
                     const Progress& progress) {
  Weights state = trainer.state();
  state.merge(progress.state());
  write_tensors(path, state);
}

void train(const Flags& flags, Trainer& trainer, LatestWeights& weights, Progress& progress) {
  // The longer a rollout waits, the older the weights that played it. So the queue is short.
  const rpc::Queue<Rollout> rollouts(kRolloutsPerUpdate / 2);
  rpc::publish(kQueue, rollouts);

  while (!progress.finished()) {
    std::vector<Rollout> batch(kRolloutsPerUpdate);
    for (Rollout& rollout : batch) {
      rollout = rollouts.pop(kUnlimited);
    }
    trainer.update(batch);
    weights.set(trainer.weights());
    // Nothing waits for the replies, so a frozen or dead actor holds nobody up.
    rpc::broadcast<load>(actors(), weights.get());

    progress.record(batch);
    if (progress.wants_test()) {
      ask_for_test(weights.get(), progress);
    }
    if (flags.checkpoint && (progress.updates() % flags.save_every == 0 || progress.finished())) {
      save_checkpoint(*flags.checkpoint, trainer, progress);
    }
  }

  // An actor that has not been told takes the learner's end for a death, and waits for another.
  for (rpc::Future<void>& told : rpc::broadcast<stop>(actors())) {
    try {
      told.get();
    } catch (const rpc::Error&) {  // It is dead, or has left already.
      continue;
    }
  }
  rollouts.close();
}

void resume(const std::filesystem::path& path, Trainer& trainer, Progress& progress) {
  try {
    const Weights saved = read_tensors(path);
    trainer.restore(saved);
    progress.restore(saved);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot resume from \"" + path.string() + "\": " + error.what());
  }
  progress.note("Resuming after update " + std::to_string(progress.updates()));
}

std::string described(const Task& task) {
  return c10::str(task.name, " (observations: ", task.observations, ", actions: ", task.actions,
                  ")");
}

std::vector<std::string> flags_of_a_new_actor(const Flags& flags) {
  if (flags.model) {
    return {"--join", "--model", std::filesystem::absolute(*flags.model)};
  }
  return {"--join"};
}

// Returns whether the score reached its target.
bool run_learner(const Flags& flags, rpc::Options options) {
  const Task task = Model(flags.model).task();
  Trainer trainer(task, flags.devices.of(0));
  Progress progress(flags, task.name);
  if (flags.checkpoint && std::filesystem::exists(*flags.checkpoint)) {
    resume(*flags.checkpoint, trainer, progress);
  }
  const examples::Invitation invitation;
  progress.note(c10::str("Training ", described(task), " until the mean score is ", flags.target));
  progress.note("To add an actor: " + invitation.command(flags_of_a_new_actor(flags)));

  LatestWeights weights;
  weights.set(trainer.weights());
  rpc::Registry registry;
  registry.add<enlist>([&](const Task& played) {
    if (played != task) {
      throw std::invalid_argument("the learner trains " + described(task) + ", and not " +
                                  described(played));
    }
    return weights.get();
  });
  options.on_join = [&](const rpc::WorkerInfo& actor) { progress.note(actor.name + " joined"); };
  options.on_loss = [&](const rpc::PeerLoss& loss) {
    if (!loss.graceful) {
      progress.note(loss.worker.name + " was lost");
    }
  };

  rpc::Agent worker = rpc::init_rpc(kLearner, registry, options);
  train(flags, trainer, weights, progress);
  worker.shutdown();

  if (flags.save) {
    write_tensors(*flags.save, weights.get());
  }
  progress.report();
  examples::report_traffic(flags, kLearner, worker);
  return progress.solved();
}

}  // namespace
}  // namespace impala

int main(int argc, char** argv) {
  using namespace impala;
  Flags flags;
  const auto work = [&](int rank, const rpc::Options& /*of_a_fixed_group*/) {
    rpc::Options options;
    options.dynamic = true;
    if (flags.lead || (rank == 0 && !flags.join)) {
      return run_learner(flags, options);
    }
    run_actor(flags, options);
    return true;
  };
  const auto spawn = [&]() -> std::optional<int> {
    if (flags.lead || flags.join) {
      return std::nullopt;
    }
    const Model checked(flags.model);  // A bad file is then one error, and not one for each worker.
    return rpc::spawn_workers({.nproc_per_node = flags.world_size, .elastic = true}, argv);
  };
  return examples::start(command_line(flags), argc, argv, work, spawn);
}
