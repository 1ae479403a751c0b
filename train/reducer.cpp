#include <algorithm>

#include <tensorcall/train/reducer.h>

namespace tensorcall::detail {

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
                 const DataParallelOptions& options)
    : group_(group),
      parameters_(std::move(parameters)),
      options_(options),
      arrivals_(parameters_.size()) {
  plan({});
}

void Reducer::plan(const std::vector<size_t>& order) {
  // The tally: two numbers a parameter, one a rank, and one for staleness.
  const int64_t tally_size = 2 * std::ssize(parameters_) + group_.size() + 1;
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

std::optional<int> Reducer::finish(const GradientHome& home, bool training) {
  Tally tally = sum_the_rest(home, training);
  bool needs_buckets = false;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    needs_buckets = needs_buckets || (tally.dense[index] && !places_[index]);
  }
  if (needs_buckets) {
    plan(agree_on_order(tally));
  }
  if (needs_buckets || tally.stale) {
    tally = sum_the_rest(home, training);
  }
  std::ranges::fill(arrivals_, 0);
  arrival_count_ = 0;
  if (tally.training_ranks.empty()) {
    return std::nullopt;
  }
  hand_out(tally, home, training);
  return tally.training_ranks.front();
}

Reducer::Tally Reducer::sum_the_rest(const GradientHome& home, bool training) {
  std::vector<at::Tensor> gradients(parameters_.size());
  if (training) {
    std::ranges::transform(parameters_, gradients.begin(),
                           [&](const at::Tensor& parameter) { return home.get(parameter); });
  }
  for (size_t next = sums_.size(); next < buckets_.size(); ++next) {
    Bucket& bucket = buckets_[next];
    if (bucket.members().empty()) {
      bucket.renew();
    }
    for (size_t member = 0; member < bucket.members().size(); ++member) {
      if (!progress_[next].stored[member]) {
        store({next, member}, gradients[bucket.members()[member].index]);
      }
    }
    if (next + 1 == buckets_.size()) {
      bucket.trailer().copy_(own_tally(gradients, training));
    }
    sums_.push_back(group_.start_sum(bucket.flat()));
  }
  for (const ReplicaGroup::WorkPtr& sum : sums_) {
    group_.wait(sum);
  }
  restart();
  return read_tally(buckets_.back().trailer());
}

at::Tensor Reducer::own_tally(const std::vector<at::Tensor>& gradients, bool training) const {
  std::vector<float> marks;
  for (const at::Tensor& gradient : gradients) {
    marks.push_back(gradient.defined() && !gradient.is_sparse() ? 1 : 0);
    marks.push_back(gradient.defined() && gradient.is_sparse() ? 1 : 0);
  }
  for (int rank = 0; rank < group_.size(); ++rank) {
    marks.push_back(training && rank == group_.rank() ? 1 : 0);
  }
  marks.push_back(stale_ ? 1 : 0);
  return at::tensor(marks, at::kFloat);
}

Reducer::Tally Reducer::read_tally(const at::Tensor& trailer) const {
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
  tally.stale = *mark > 0;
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

void Reducer::hand_out(const Tally& tally, const GradientHome& home, bool training) {
  const int64_t divisor =
      options_.average_over_training_ranks ? std::ssize(tally.training_ranks) : group_.size();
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
      const at::Tensor own = training ? home.get(parameters_[index]) : at::Tensor();
      averages[index] = group_.sum_sparse(own.defined() ? own / divisor : own, parameters_[index]);
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (averages[index].defined() || !training) {
      home.set(parameters_[index], std::move(averages[index]));
    }
  }
}

}  // namespace tensorcall::detail
