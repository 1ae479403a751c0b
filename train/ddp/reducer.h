#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/autograd/tape.h>
#include <tensorcall/train/ddp/bucket.h>
#include <tensorcall/train/ddp/data_parallel_options.h>
#include <tensorcall/train/ddp/replica_group.h>

namespace tensorcall::detail {

/// Where a backward pass leaves its gradients: in a context's tape, or with none in `grad()`.
struct GradientHome {
  std::shared_ptr<Tape> tape = {};

  at::Tensor get(const at::Tensor& leaf) const;
  void set(const at::Tensor& leaf, at::Tensor gradient) const;

  friend bool operator==(const GradientHome&, const GradientHome&) = default;
};

/// Averages gradients over the replicas, in rounds: one for each backward pass.
///
/// In a round every rank sums the same buckets in the same order, each as soon as it is full. The
/// last waits for the end of the pass, and carries a tally of which ranks are still training and
/// which parameters have a gradient. So all come to the same decisions with no further message.
/// It only reads a rank's own gradients, so a round can be repeated.
///
/// One thread at a time may use it, with gradients off.
class Reducer {
 public:
  /// What one rank brings to a round.
  struct Share {
    /// Where its gradients are. Without this it adds zeros.
    std::optional<GradientHome> home;
    /// Whether it is in a backward pass, and not waiting in `join`.
    bool training = false;
    /// Whether its model has changed, which makes the round void.
    bool changed = false;
  };

  /// What a round came to, which is the same on all ranks.
  struct Outcome {
    std::vector<int> training_ranks;
    bool changed = false;
    /// By parameter, and undefined where no rank has a gradient. There are none if no rank is
    /// training, or a model has changed.
    std::vector<at::Tensor> averages;
  };

  /// `model` is a number that all ranks agree on, and that tells the models of one group apart.
  Reducer(ReplicaGroup& group, std::vector<at::Tensor> parameters,
          const DataParallelOptions& options, int64_t model);

  /// The parameter at this place has got its gradient.
  void on_gradient(size_t index, const GradientHome& home);
  /// Starts the sums of the buckets whose turn has come and that are full, before the round ends.
  void start_early_sums();
  /// What has been stored in this round is out of date, since its pass failed.
  void forget_gradients();

  /// Ends the round. Throws a UsageError on all ranks if some were in a round of another model.
  Outcome finish(const Share& share);

 private:
  struct Place {
    size_t bucket = 0;
    size_t member = 0;
  };

  struct Progress {
    std::vector<bool> stored;
    size_t stored_count = 0;
  };

  /// The sum of what each rank has to say at the end of its pass.
  struct Tally {
    std::vector<int> training_ranks;
    // By parameter: whether any rank has a gradient of that kind.
    std::vector<bool> dense;
    std::vector<bool> sparse;
    /// How many ranks brought gradients.
    int64_t contributors = 0;
    bool stale = false;
    bool changed = false;
    bool mixes_models = false;
  };

  void plan(const std::vector<size_t>& order);
  /// The parameters that are in a bucket or need one, by their latest arrival on any rank.
  std::vector<size_t> agree_on_order(const Tally& tally);
  void restart();
  void store(Place place, const at::Tensor& gradient);
  Tally sum_the_rest(const Share& share);
  void write_tally(const at::Tensor& trailer, const std::vector<at::Tensor>& gradients,
                   const Share& share) const;
  Tally read_tally(const at::Tensor& trailer) const;
  std::vector<at::Tensor> averages(const Tally& tally, const Share& share);

  ReplicaGroup& group_;
  const std::vector<at::Tensor> parameters_;
  const DataParallelOptions options_;
  const int64_t model_;

  std::vector<Bucket> buckets_;
  /// By parameter. It has none until some rank has had a dense gradient for it.
  std::vector<std::optional<Place>> places_;

  // This round's.
  std::vector<Progress> progress_;
  std::vector<ReplicaGroup::WorkPtr> sums_;
  /// By parameter: its turn among the gradients, or 0 if none has come.
  std::vector<int64_t> arrivals_;
  int64_t arrival_count_ = 0;
  /// Whether a bucket has left with a gradient that changed afterwards.
  bool stale_ = false;
};

}  // namespace tensorcall::detail
