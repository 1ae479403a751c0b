#include <algorithm>

#include <c10/util/ScopeExit.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/ddp/reducer.h>

namespace tensorcall::detail {
namespace {

/// A rank marks one of this many places in the tally, by the number of its model.
constexpr int64_t kModelMarks = 16;

}  // namespace

at::Tensor GradientHome::get(const at::Tensor& leaf) const {
  return tape ? tape->gradient(leaf) : leaf.grad();
}

void GradientHome::set(const at::Tensor& leaf, at::Tensor gradient) const {
  if (tape) {
    tape->replace(leaf, std::move(gradient));
  } else {
    leaf.mutable_grad() = std::move(gradient);
  }
}

Reducer::Reducer(ReplicaGroup& group, std::vector<at::Tensor> parameters,
                 const DataParallelOptions& options, int64_t model)
    : group_(group),
      parameters_(std::move(parameters)),
      options_(options),
      model_(model),
      arrivals_(parameters_.size()) {
  plan({});
}

void Reducer::plan(const std::vector<size_t>& order) {
  // The tally has two numbers a parameter, one a rank, the models' marks, and three more.
  const int64_t tally_size = 2 * std::ssize(parameters_) + group_.size() + kModelMarks + 3;
  buckets_ = plan_buckets(parameters_, order, options_.bucket_bytes, tally_size, group_.device());
  places_.assign(parameters_.size(), std::nullopt);
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    for (size_t member = 0; member < buckets_[bucket].members().size(); ++member) {
      places_[buckets_[bucket].members()[member].index] = Place{bucket, member};
    }
  }
  restart();
}

void Reducer::restart() {
  sums_.clear();
  stale_ = false;
  progress_.clear();
  for (const Bucket& bucket : buckets_) {
    progress_.push_back({std::vector<bool>(bucket.members().size())});
  }
}

void Reducer::on_gradient(size_t index, const GradientHome& home) {
  arrivals_[index] = ++arrival_count_;
  const std::optional<Place> place = places_[index];
  if (!place) {
    return;
  }
  if (place->bucket < sums_.size()) {
    stale_ = true;  // A pass within the pass has added to it.
    return;
  }
  store(*place, home.get(parameters_[index]));
}

void Reducer::start_early_sums() {
  for (size_t next = sums_.size();
       next + 1 < buckets_.size() && progress_[next].stored_count == progress_[next].stored.size();
       ++next) {
    sums_.push_back(group_.start_sum(buckets_[next].flat()));
  }
}

void Reducer::forget_gradients() {
  // The other ranks count on the sums that have been started, so the round goes on from there.
  stale_ = !sums_.empty();
  for (size_t bucket = sums_.size(); bucket < buckets_.size(); ++bucket) {
    progress_[bucket] = {std::vector<bool>(buckets_[bucket].members().size())};
  }
}

void Reducer::store(Place place, const at::Tensor& gradient) {
  Progress& progress = progress_[place.bucket];
  if (progress.stored_count == 0) {
    buckets_[place.bucket].renew();
  }
  // Dividing first keeps a sum of halves from overflowing.
  buckets_[place.bucket].store(place.member, gradient, 1.0 / group_.size());
  if (!progress.stored[place.member]) {
    progress.stored[place.member] = true;
    ++progress.stored_count;
  }
}

Reducer::Outcome Reducer::finish(const Share& share) {
  const auto forget_arrivals = c10::make_scope_exit([this] {
    std::ranges::fill(arrivals_, 0);
    arrival_count_ = 0;
  });
  Tally tally = sum_the_rest(share);
  if (tally.mixes_models) {
    throw UsageError(
        "the ranks of one process group are averaging different models; all must run the same "
        "backward passes, and join() stands in for those of one model only");
  }
  if (tally.changed || tally.training_ranks.empty()) {
    return {tally.training_ranks, tally.changed, {}};
  }
  bool needs_buckets = false;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    needs_buckets = needs_buckets || (tally.dense[index] && !places_[index]);
  }
  if (needs_buckets) {
    plan(agree_on_order(tally));
  }
  if (needs_buckets || tally.stale) {
    tally = sum_the_rest(share);
  }
  return {tally.training_ranks, false, averages(tally, share)};
}

Reducer::Tally Reducer::sum_the_rest(const Share& share) {
  std::vector<at::Tensor> gradients(parameters_.size());
  for (size_t index = 0; share.home && index < parameters_.size(); ++index) {
    gradients[index] = share.home->get(parameters_[index]);
  }
  for (size_t next = sums_.size(); next < buckets_.size(); ++next) {
    Bucket& bucket = buckets_[next];
    if (!share.home || bucket.members().empty()) {
      // This does not go by the parameters, whose shapes may have changed.
      bucket.renew();
      bucket.flat().zero_();
    }
    for (size_t member = 0; share.home && member < bucket.members().size(); ++member) {
      if (!progress_[next].stored[member]) {
        store({next, member}, gradients[bucket.members()[member].index]);
      }
    }
    if (next + 1 == buckets_.size()) {
      write_tally(bucket.trailer(), gradients, share);
      group_.sum(bucket.flat());
    } else {
      sums_.push_back(group_.start_sum(bucket.flat()));
    }
  }
  for (const ReplicaGroup::WorkPtr& sum : sums_) {
    group_.wait(sum);
  }
  restart();
  return read_tally(buckets_.back().trailer());
}

void Reducer::write_tally(const at::Tensor& trailer, const std::vector<at::Tensor>& gradients,
                          const Share& share) const {
  std::vector<float> marks;
  const auto mark = [&](bool holds) { marks.push_back(holds ? 1 : 0); };
  for (const at::Tensor& gradient : gradients) {
    mark(gradient.defined() && !gradient.is_sparse());
    mark(gradient.defined() && gradient.is_sparse());
  }
  for (int rank = 0; rank < group_.size(); ++rank) {
    mark(share.training && rank == group_.rank());
  }
  for (int64_t place = 0; place < kModelMarks; ++place) {
    mark(place == model_ % kModelMarks);
  }
  mark(share.home.has_value());
  mark(stale_);
  mark(share.changed);
  // Only a copy from pinned memory is sure not to make this thread wait for the device's stream.
  const at::Tensor values = at::tensor(marks, at::kFloat).to(trailer.scalar_type());
  trailer.copy_(trailer.is_cpu() ? values : values.pin_memory(), /*non_blocking=*/true);
}

Reducer::Tally Reducer::read_tally(const at::Tensor& trailer) const {
  // This waits for the device's stream. It has to, since the tally decides which collectives
  // follow.
  const at::Tensor marks = trailer.to(at::kCPU, at::kFloat);
  const float* mark = marks.const_data_ptr<float>();
  Tally tally;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    tally.dense.push_back(*mark++ > 0);
    tally.sparse.push_back(*mark++ > 0);
  }
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (*mark++ > 0) {
      tally.training_ranks.push_back(rank);
    }
  }
  tally.mixes_models = std::count(mark, mark + kModelMarks, 0.F) != kModelMarks - 1;
  mark += kModelMarks;
  tally.contributors = static_cast<int64_t>(*mark++);
  tally.stale = *mark++ > 0;
  tally.changed = *mark > 0;
  return tally;
}

std::vector<size_t> Reducer::agree_on_order(const Tally& tally) {
  const at::Tensor latest =
      at::stack(group_.gather_rows(at::tensor(arrivals_, at::kLong))).amax(0).cpu();
  const auto* turns = latest.const_data_ptr<int64_t>();
  std::vector<size_t> order;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (tally.dense[index] || places_[index]) {
      order.push_back(index);
    }
  }
  // One that no pass reached this time goes last, where it holds up no other.
  std::ranges::stable_sort(
      order, {}, [&](size_t index) { return turns[index] == 0 ? INT64_MAX : turns[index]; });
  return order;
}

std::vector<at::Tensor> Reducer::averages(const Tally& tally, const Share& share) {
  const int64_t divisor = options_.average_over_training_ranks ? tally.contributors : group_.size();
  if (divisor != group_.size()) {
    for (const Bucket& bucket : buckets_) {
      bucket.flat().mul_(static_cast<double>(group_.size()) / static_cast<double>(divisor));
    }
  }
  std::vector<at::Tensor> averages(parameters_.size());
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (!tally.dense[index] && !tally.sparse[index]) {
      continue;
    }
    if (const std::optional<Place> place = places_[index]) {
      averages[index] = buckets_[place->bucket].gradient(place->member);
    } else {
      const at::Tensor own = share.home ? share.home->get(parameters_[index]) : at::Tensor();
      averages[index] = group_.sum_sparse(own.defined() ? own / divisor : own, parameters_[index]);
    }
  }
  return averages;
}

}  // namespace tensorcall::detail
