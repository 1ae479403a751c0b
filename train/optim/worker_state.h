#pragma once

// One worker's side of saving and loading a checkpoint.

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/train/checkpoint/checkpoint.h>
#include <tensorcall/train/optim/optimizer_shard.h>

namespace tensorcall::detail {

/// What a worker has of the training state, besides its random generators.
struct WorkerShare {
  /// It is empty if the worker owns no parameter.
  RRef<OptimizerShard> shard = {};
  std::vector<RRef<ModuleWeights>> modules = {};
};

/// That worker's part of a checkpoint.
struct SavedPart {
  /// In the order in which the driver listed them. Their names and modules are not set.
  std::vector<SavedWeight> parameters = {};
  /// Their modules are places in the worker's share.
  std::vector<SavedWeight> buffers = {};
  std::vector<SavedArchive> archives = {};
  std::vector<SavedGenerator> generators = {};
  /// All that the above refer to.
  std::vector<TensorInfo> tensors = {};
};

/// Calls `use` with this worker's state and its tensors, uncopied, while nothing can change them.
void with_worker_state(const WorkerShare& share,
                       c10::function_ref<void(const SavedPart&, const NamedTensors&)> use);

/// A copy of a worker's tensors, which the driver reads as one stream of bytes. Its pieces have one
/// size, so that the driver's receive buffers are reused.
class Snapshot {
 public:
  static constexpr int64_t kPieceBytes = int64_t{16} << 20U;

  explicit Snapshot(const NamedTensors& tensors);

  /// Frees what it hands out. Only the last piece is smaller than `kPieceBytes`.
  at::Tensor next_piece();

 private:
  std::deque<at::Tensor> tensors_;
  /// How many bytes of the first tensor have been handed out, and how many of all have not.
  size_t offset_ = 0;
  int64_t remaining_ = 0;
};

struct TakenSnapshot {
  SavedPart state;
  RRef<Snapshot> bytes;
};

TakenSnapshot take_snapshot(const WorkerShare& share);

/// A load on one worker. Nothing changes before `commit`, so that no worker takes a checkpoint that
/// another refuses. It lives behind an RRef, so its methods take turns.
class PendingLoad {
 public:
  explicit PendingLoad(WorkerShare share);

  /// The worker's parameters and buffers, as they are now.
  SavedPart outline() const { return outline_; }

  // The tensors come in one of these ways. The worker that has the file reads its weights only as
  // it commits them, and so needs no memory for a second copy.
  void receive(NamedTensors tensors);
  void read_from(std::shared_ptr<const CheckpointReader> file) { file_ = std::move(file); }

  /// Checks all that `commit` will use. The parameters and buffers are in the outline's order.
  void prepare(SavedPart saved);
  void commit();

 private:
  at::Tensor tensor(const std::string& name) const;
  void prepare_weights(const std::vector<SavedWeight>& own, const std::vector<SavedWeight>& saved);
  void prepare_optimizers(OptimizerShard& shard, const SavedPart& saved);
  void prepare_generators(const std::vector<SavedGenerator>& saved);

  const WorkerShare share_;
  SavedPart outline_;
  /// The worker's own tensors, by their names in the outline.
  std::map<std::string, at::Tensor> targets_;
  std::map<std::string, at::Tensor> received_;
  std::shared_ptr<const CheckpointReader> file_;

  /// For each target, the name of its tensor in the checkpoint.
  std::map<std::string, std::string> sources_;
  std::vector<OptimizerPtr> optimizers_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

struct BegunLoad {
  SavedPart outline;
  RRef<PendingLoad> load;
};

BegunLoad begin_load(WorkerShare share);

void add_worker_state_functions(Registry& registry);

}  // namespace tensorcall::detail
