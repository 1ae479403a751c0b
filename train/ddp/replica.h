#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/autograd/countdown.h>
#include <tensorcall/autograd/libtorch_versions.h>
#include <tensorcall/train/ddp/reducer.h>
#include <tensorcall/train/ddp/replica_state.h>

namespace tensorcall::detail {

/// While one that is on lives, the passes that this thread runs are as under a NoSyncGuard, for
/// every replica that they reach.
class AccumulatingPasses {
 public:
  explicit AccumulatingPasses(bool on);
  AccumulatingPasses(const AccumulatingPasses&) = delete;
  AccumulatingPasses& operator=(const AccumulatingPasses&) = delete;
  ~AccumulatingPasses();

 private:
  bool outer_;
};

/// Joins a Reducer to the backward passes that reach a module, whichever engine runs them.
///
/// Hooks come on any thread. `mutex_` guards all that changes but `pauses`, and is held during
/// collectives.
class Replica : public std::enable_shared_from_this<Replica> {
 public:
  Replica(std::shared_ptr<const torch::nn::Module> module,
          c10::intrusive_ptr<c10d::Backend> backend, const DataParallelOptions& options);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  /// Hooks all parameters, and lists this replica among those of its group.
  void start();
  /// Hooks the parameters that require gradients and have lost their hook.
  void watch_parameters();
  /// A pass has come to the node of an output, or has run a parameter's.
  void on_node(std::optional<size_t> parameter);
  void join(const std::function<void()>& step);

  /// How many NoSyncGuards there are.
  std::atomic<int> pauses = 0;

 private:
  struct Hooked {
    /// A parameter holds its accumulator only weakly.
    NodePtr accumulator;
    uintptr_t key = 0;
  };

  /// A context's pass is known by its countdown, and one of libtorch's by its graph task's id.
  using PassId = std::pair<const Countdown*, int>;

  struct OpenPass {
    PassId id;
    GradientHome home;
  };

  /// This process's replicas that use the same group, in the order of their making.
  std::vector<std::shared_ptr<Replica>> replicas_of_group() const;
  /// A collective. Returns a number that no other live model of the group has, on any rank.
  int64_t agree_on_number();
  void hook(size_t index);
  /// Whether a pass is under way. If the last one failed, its gradients are forgotten.
  bool in_pass();
  void begin_pass(Countdown* countdown, const GradientHome& home);
  void end_pass(PassId id);
  /// Returns the averages by parameter, or none if no rank is training any more.
  std::vector<at::Tensor> finish_round(std::optional<GradientHome> home, bool training);
  void look_for_drift(size_t training_ranks);

  std::mutex mutex_;
  ReplicaState state_;
  ReplicaGroup group_;
  const int64_t number_;
  Reducer reducer_;
  std::vector<Hooked> hooks_;

  /// Owned by the callback that ends the pass, so it expires when a pass fails.
  std::weak_ptr<const OpenPass> pass_;
  bool round_open_ = false;
  /// Whether buckets may leave during this round's pass.
  bool sums_early_ = false;
  /// How the model had changed when this round began, if it had.
  std::string change_;
  /// Where passes under a NoSyncGuard have left gradients since the last round: in `grad()`, or in
  /// a context, which may have closed.
  bool unsynced_grad_ = false;
  std::weak_ptr<Tape> unsynced_tape_;

  /// The lowest rank that trained in the latest round.
  int leader_ = 0;
  /// Whether the latest round had both ranks that train and ranks that wait in `join`.
  bool uneven_ = false;
  /// The rounds since the latest `join`. It is empty until some rank has waited in one.
  std::optional<uint64_t> rounds_since_join_;
};

}  // namespace tensorcall::detail
