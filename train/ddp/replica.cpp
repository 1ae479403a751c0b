#include <algorithm>
#include <bit>

#include <torch/csrc/autograd/engine.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/autograd/reentry.h>
#include <tensorcall/train/ddp/replica.h>

namespace tensorcall::detail {
namespace {

thread_local bool passes_accumulate = false;

using torch::autograd::variable_list;

/// After a `join`, the replicas are compared in each of this many rounds, and then ever more
/// rarely.
constexpr uint64_t kCloselyWatchedRounds = 8;

/// All replicas in this process, in the order of their making.
struct LiveReplicas {
  static LiveReplicas& instance() {
    static auto& live = *new LiveReplicas;
    return live;
  }

  std::mutex mutex;
  std::vector<std::pair<const c10d::Backend*, std::weak_ptr<Replica>>> list;
};

class ParameterHook final : public torch::autograd::FunctionPostHook {
 public:
  ParameterHook(std::weak_ptr<Replica> replica, size_t index)
      : replica_(std::move(replica)), index_(index) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (const auto replica = replica_.lock()) {
      replica->on_node(index_);
    }
    return outputs;
  }

 private:
  std::weak_ptr<Replica> replica_;
  size_t index_;
};

/// Gives the average the graph that `create_graph` has given this rank's own gradient, if any. A
/// pass through that is averaged in its turn, which makes it the derivative of the average.
at::Tensor with_graph_of(const at::Tensor& own, const at::Tensor& average) {
  if (!own.defined() || !own.requires_grad()) {
    return average;
  }
  const c10::AutoGradMode record(true);
  return average + (own - own.detach());
}

/// `grad()`, and this thread's context if it has one.
std::vector<GradientHome> homes_in_reach() {
  std::vector<GradientHome> homes(1);
  if (const auto context = autograd::current_context()) {
    homes.push_back({scope_agent()->contexts().tape_of(*context)});
  }
  return homes;
}

}  // namespace

AccumulatingPasses::AccumulatingPasses(bool on) : outer_(passes_accumulate) {
  passes_accumulate = outer_ || on;
}

AccumulatingPasses::~AccumulatingPasses() {
  passes_accumulate = outer_;
}

Replica::Replica(std::shared_ptr<const torch::nn::Module> module,
                 c10::intrusive_ptr<c10d::Backend> backend, const DataParallelOptions& options)
    : state_(std::move(module), options),
      group_(std::move(backend), state_.device()),
      number_(agree_on_number()),
      reducer_(group_, state_.parameters(), options, number_),
      hooks_(state_.parameters().size()) {
  const c10::NoGradGuard no_graph;
  state_.check_replicas_agree(group_);
  group_.broadcast(state_.parameters(), 0);
  group_.broadcast(state_.buffers(), 0);
}

Replica::~Replica() {
  for (const auto& [accumulator, key] : hooks_) {
    if (accumulator) {
      accumulator->del_post_hook(key);
    }
  }
}

std::vector<std::shared_ptr<Replica>> Replica::replicas_of_group() const {
  std::vector<std::shared_ptr<Replica>> replicas;
  LiveReplicas& live = LiveReplicas::instance();
  const std::scoped_lock lock(live.mutex);
  for (const auto& [backend, weak] : live.list) {
    if (auto replica = backend == &group_.backend() ? weak.lock() : nullptr) {
      replicas.push_back(std::move(replica));
    }
  }
  return replicas;
}

int64_t Replica::agree_on_number() {
  const auto others = replicas_of_group();
  return std::ranges::max(group_.gather_number(others.empty() ? 0 : others.back()->number_ + 1));
}

void Replica::start() {
  for (size_t index = 0; index < hooks_.size(); ++index) {
    // A frozen parameter is thawed for a moment, so that it has its hook when the user thaws it.
    const at::Tensor& parameter = state_.parameters()[index];
    const bool thaw = !parameter.requires_grad() && !parameter.is_inference() &&
                      (parameter.is_floating_point() || parameter.is_complex());
    if (thaw) {
      parameter.set_requires_grad(true);
    }
    hook(index);
    if (thaw) {
      parameter.set_requires_grad(false);
    }
  }
  LiveReplicas& live = LiveReplicas::instance();
  const std::scoped_lock lock(live.mutex);
  std::erase_if(live.list, [](const auto& entry) { return entry.second.expired(); });
  live.list.emplace_back(&group_.backend(), weak_from_this());
}

void Replica::watch_parameters() {
  const std::scoped_lock lock(mutex_);
  // The forward pass of a converted model would fail with a less helpful error of libtorch's.
  if (const std::string conversion = state_.conversion(); !conversion.empty()) {
    throw UsageError(conversion);
  }
  // A conversion and its reverse leave a parameter as it was, but with a new accumulator.
  for (size_t index = 0; index < hooks_.size(); ++index) {
    hook(index);
  }
}

void Replica::hook(size_t index) {
  NodePtr node = torch::autograd::impl::grad_accumulator(state_.parameters()[index]);
  if (node && node != hooks_[index].accumulator) {
    const uintptr_t key =
        node->add_post_hook(std::make_unique<ParameterHook>(weak_from_this(), index));
    hooks_[index] = {std::move(node), key};
  }
}

bool Replica::in_pass() {
  if (round_open_ && pass_.expired()) {
    reducer_.forget_gradients();
    round_open_ = false;
  }
  return round_open_;
}

void Replica::on_node(std::optional<size_t> parameter) {
  const Reentry* const reentry = Reentry::running();
  Countdown* const countdown = reentry != nullptr ? &reentry->countdown() : nullptr;
  const GradientHome home{countdown != nullptr ? countdown->tape() : nullptr};
  const std::scoped_lock lock(mutex_);
  if (pauses > 0 || passes_accumulate) {
    unsynced_grad_ = !home.tape;
    unsynced_tape_ = home.tape;
    return;
  }
  if (!in_pass()) {
    begin_pass(countdown, home);
  } else if (const auto pass = pass_.lock(); pass && pass->home != home) {
    throw UsageError(
        "a backward pass reached a DistributedDataParallel model while another, which keeps its "
        "gradients elsewhere, was under way; a replica takes one pass at a time");
  }
  if (parameter && change_.empty()) {
    const c10::NoGradGuard no_graph;
    reducer_.on_gradient(*parameter, home);
    if (sums_early_) {
      reducer_.start_early_sums();
    }
  }
}

void Replica::begin_pass(Countdown* countdown, const GradientHome& home) {
  change_ = state_.change();
  const PassId id{countdown,
                  countdown != nullptr ? 0 : torch::autograd::get_current_graph_task_id()};
  const auto pass = std::make_shared<const OpenPass>(OpenPass{id, home});
  // Ranks can reach the models of one group in different orders, and would mix up their sums. So
  // those all wait for the end of the pass, and then go in the order of their making.
  const auto replicas = replicas_of_group();
  sums_early_ = replicas.size() == 1;
  const auto end = [replicas, pass] {
    for (const auto& replica : replicas) {
      replica->end_pass(pass->id);
    }
  };
  if (countdown != nullptr) {
    countdown->at_end(end);
  } else {
    torch::autograd::Engine::get_default_engine().queue_callback(end);
  }
  pass_ = pass;
  round_open_ = true;
}

void Replica::end_pass(PassId id) {
  const std::scoped_lock lock(mutex_);
  const auto pass = pass_.lock();
  if (!round_open_ || !pass || pass->id != id) {
    return;
  }
  round_open_ = false;
  const std::vector<at::Tensor> averages = finish_round(pass->home, /*training=*/true);
  for (size_t index = 0; index < averages.size(); ++index) {
    if (averages[index].defined()) {
      const at::Tensor& parameter = state_.parameters()[index];
      pass->home.set(parameter, with_graph_of(pass->home.get(parameter), averages[index]));
    }
  }
}

std::vector<at::Tensor> Replica::finish_round(std::optional<GradientHome> home, bool training) {
  const c10::NoGradGuard no_graph;
  if (!change_.empty()) {
    home.reset();
  }
  Reducer::Outcome outcome = reducer_.finish({std::move(home), training, !change_.empty()});
  if (outcome.changed) {
    ReplicaState::refuse_change(group_, change_);
  }
  look_for_drift(outcome.training_ranks.size());
  unsynced_grad_ = false;
  unsynced_tape_.reset();
  if (!outcome.training_ranks.empty()) {
    leader_ = outcome.training_ranks.front();
    // A retained graph has saved the buffers, and does not see batch norm's own updates either.
    group_.broadcast(state_.buffers(), leader_, ReplicaGroup::Write::Unseen);
  }
  return std::move(outcome.averages);
}

// Optimizers are out of sight here, so a state that has fallen behind shows only in the parameters.
// Those must be equal in each round up to the first in which a rank has called `join`.
void Replica::look_for_drift(size_t training_ranks) {
  const bool all_train = std::cmp_equal(training_ranks, group_.size());
  if (rounds_since_join_ && !uneven_) {
    // The count is 1 during the check, so that a check that fails is repeated in the next round.
    const uint64_t round = std::exchange(*rounds_since_join_, 1) + 1;
    if (round > 1 && (!all_train || round <= kCloselyWatchedRounds || std::has_single_bit(round))) {
      state_.check_no_drift(group_, round - 1);
    }
    rounds_since_join_ = round;
  }
  if (training_ranks == 0 && (uneven_ || rounds_since_join_)) {
    rounds_since_join_ = 0;
  }
  uneven_ = training_ranks > 0 && !all_train;
}

void Replica::join(const std::function<void()>& step) {
  std::unique_lock lock(mutex_);
  if (in_pass()) {
    throw UsageError("join() was called during a backward pass of the same model");
  }
  const std::vector<GradientHome> homes = homes_in_reach();
  const auto hand_out = [&](const std::vector<at::Tensor>& gradients) {
    for (const GradientHome& home : homes) {
      for (size_t index = 0; index < gradients.size(); ++index) {
        home.set(state_.parameters()[index], gradients[index]);
      }
    }
  };
  const auto take_part = [this] {
    change_ = state_.change();
    const GradientHome unsynced{unsynced_tape_.lock()};
    return finish_round(unsynced_grad_ || unsynced.tape ? std::optional(unsynced) : std::nullopt,
                        /*training=*/false);
  };

  bool has_waited = false;
  for (auto averages = take_part(); !averages.empty(); averages = take_part()) {
    has_waited = true;
    hand_out(std::exchange(averages, {}));
    if (step) {
      lock.unlock();
      step();
      lock.lock();
    }
  }
  if (has_waited) {
    // A loop that clears gradients after each step would add these to its next batch's.
    hand_out(std::vector<at::Tensor>(state_.parameters().size()));
  }
  const c10::NoGradGuard no_graph;
  group_.broadcast(state_.parameters(), leader_);
  group_.broadcast(state_.buffers(), leader_);
}

}  // namespace tensorcall::detail
