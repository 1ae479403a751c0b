#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/autograd/tape.h>
#include <tensorcall/train/bucket.h>
#include <tensorcall/train/data_parallel_options.h>
#include <tensorcall/train/replica_group.h>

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
/// A rank's own gradients stay as they are until the round has succeeded, so it can be repeated.
///
/// One thread at a time may use it, with gradients off.
class Reducer {
 public:
  Reducer(ReplicaGroup& group, std::vector<at::Tensor> parameters,
          const DataParallelOptions& options);

  /// The parameter at this place has got its gradient.
  void on_gradient(size_t index, const GradientHome& home);
  /// What has been stored in this round is out of date, since its pass failed.
  void forget_gradients();

  /// Ends the round, and leaves the averages in `home`. A rank that is not `training` adds nothing
  /// to them. Returns the lowest rank that is, if there is one.
  std::optional<int> finish(const GradientHome& home, bool training);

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
    bool stale = false;
  };

  void plan(const std::vector<size_t>& order);
  /// The parameters that are in a bucket or need one, by their latest arrival on any rank.
  std::vector<size_t> agree_on_order(const Tally& tally);
  void restart();
  void store(Place place, const at::Tensor& gradient);
  Tally sum_the_rest(const GradientHome& home, bool training);
  at::Tensor own_tally(const std::vector<at::Tensor>& gradients, bool training) const;
  Tally read_tally(const at::Tensor& trailer) const;
  void hand_out(const Tally& tally, const GradientHome& home, bool training);

  ReplicaGroup& group_;
  const std::vector<at::Tensor> parameters_;
  const DataParallelOptions options_;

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
