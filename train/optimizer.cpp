#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <numeric>

#include <tensorcall/rref/references.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/train/optimizer.h>

namespace tensorcall {
namespace {

using detail::OptimizerShard;
using detail::SavedParameter;

/// Keeps the division finite. It is libtorch's, so that both clip alike.
constexpr double kNormEpsilon = 1e-6;

double checked_rate(double rate) {
  if (!std::isfinite(rate) || rate < 0) {
    throw UsageError(c10::str("a learning rate must be finite and not negative, but is ", rate));
  }
  return rate;
}

/// Runs `work`, and makes what the file or an owner's check throws a CheckpointError.
template <class F>
auto with_checkpoint_errors(const char* verb, const std::filesystem::path& path, F work) {
  const std::string subject = c10::str("cannot ", verb, " the checkpoint ", path, ": ");
  try {
    return work();
  } catch (const RemoteError& error) {
    throw CheckpointError(subject + "on " + error.worker() + ", " + error.message(),
                          error.worker());
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw CheckpointError(subject + error.what());
  }
}

}  // namespace

struct DistributedOptimizer::State {
  struct Owner {
    RRef<OptimizerShard> shard;
    /// The places of its parameters in the list.
    std::vector<size_t> indices;
  };

  struct Settings {
    int64_t steps = 0;
    std::optional<double> learning_rate;
    std::optional<double> max_norm;
  };

  /// Calls `ask(owner)`, which returns a future, for all owners at once.
  template <class Ask>
  auto ask_owners(Ask ask) const {
    std::vector<std::invoke_result_t<Ask, const Owner&>> answers;
    answers.reserve(owners.size());
    for (const Owner& owner : owners) {
      answers.push_back(ask(owner));
    }
    return detail::settle_all(answers);
  }

  Settings current_settings() {
    const std::scoped_lock lock(mutex);
    return settings;
  }

  /// Counts a step, and returns its learning rate unless that is the options' own.
  std::optional<double> begin_step() {
    const std::scoped_lock lock(mutex);
    const auto rate = schedule ? checked_rate(schedule(settings.steps)) : settings.learning_rate;
    ++settings.steps;
    return rate;
  }

  std::shared_ptr<detail::Runtime> agent;
  std::string optimizer_name;
  size_t parameter_count = 0;
  std::vector<Owner> owners;

  /// Guards what follows it. The rest does not change after construction.
  std::mutex mutex;
  Settings settings;
  Schedule schedule;
};

DistributedOptimizer::DistributedOptimizer(const std::vector<RRef<at::Tensor>>& parameters,
                                           const detail::OptimizerType& type,
                                           c10::function_ref<void(Writer&)> write_options)
    : state_(std::make_unique<State>()) {
  if (parameters.empty()) {
    throw UsageError("a DistributedOptimizer needs at least one parameter");
  }
  std::map<int, std::vector<size_t>> by_rank;
  for (size_t i = 0; i < parameters.size(); ++i) {
    by_rank[parameters[i].owner().rank].push_back(i);
  }
  state_->agent = parameters.front().target().handle->agent();
  state_->optimizer_name = type.name;
  state_->parameter_count = parameters.size();
  for (auto& [rank, indices] : by_rank) {
    state_->owners.push_back({{}, std::move(indices)});
  }

  const auto shards = state_->ask_owners([&](const State::Owner& owner) {
    std::vector<detail::NumberedParameter> owned;
    owned.reserve(owner.indices.size());
    for (const size_t index : owner.indices) {
      owned.push_back({static_cast<int64_t>(index), parameters[index]});
    }
    auto call = detail::Call::function(state_->agent, owned.front().ref.owner(), type.constructor,
                                       detail::CallStyle::Async);
    call.arguments().write(owned);
    write_options(call.arguments());
    using Shard = RRef<OptimizerShard>;
    return Future<Shard>(std::move(call).send(&detail::decode_value<Shard>));
  });
  for (size_t i = 0; i < shards.size(); ++i) {
    state_->owners[i].shard = shards[i];
  }
}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer::~DistributedOptimizer() = default;

DistributedOptimizer::State& DistributedOptimizer::state() const {
  if (!state_) {
    detail::throw_empty_handle("DistributedOptimizer");
  }
  return *state_;
}

void DistributedOptimizer::step(autograd::ContextId context) {
  State& self = state();
  const autograd::Scope scope(self.agent, context);
  double scale = 1;
  if (const auto max_norm = self.current_settings().max_norm) {
    const double norm = gradient_norm(context);
    if (!std::isfinite(norm)) {
      throw Error(c10::str("the gradients' norm is ", norm,
                           ", so they cannot be clipped; no weight has changed"));
    }
    scale = std::min(1.0, *max_norm / (norm + kNormEpsilon));
  }

  const std::optional<double> rate = self.begin_step();
  self.ask_owners([&](const State::Owner& owner) {
    return owner.shard.rpc_async<&OptimizerShard::step>(rate, scale);
  });
}

int64_t DistributedOptimizer::steps() const {
  return state().current_settings().steps;
}

void DistributedOptimizer::set_learning_rate(double rate) {
  const std::scoped_lock lock(state().mutex);
  state_->settings.learning_rate = checked_rate(rate);
  state_->schedule = nullptr;
}

void DistributedOptimizer::set_schedule(Schedule schedule) {
  if (!schedule) {
    throw UsageError("set_schedule was given no function; set_learning_rate ends a schedule");
  }
  const std::scoped_lock lock(state().mutex);
  state_->schedule = std::move(schedule);
}

void DistributedOptimizer::set_max_gradient_norm(std::optional<double> max_norm) {
  if (max_norm && !(*max_norm > 0)) {
    throw UsageError(c10::str("a maximum gradient norm must be positive, but is ", *max_norm));
  }
  const std::scoped_lock lock(state().mutex);
  state_->settings.max_norm = max_norm;
}

double DistributedOptimizer::gradient_norm(autograd::ContextId context) const {
  const autograd::Scope scope(state().agent, context);
  const std::vector<double> squares = state_->ask_owners([](const State::Owner& owner) {
    return owner.shard.rpc_async<&OptimizerShard::squared_gradient_norm>();
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void DistributedOptimizer::save(const std::filesystem::path& path) const {
  State& self = state();
  with_checkpoint_errors("save", path, [&] {
    const State::Settings settings = self.current_settings();
    detail::Checkpoint checkpoint{self.optimizer_name, settings.steps, settings.learning_rate,
                                  std::vector<SavedParameter>(self.parameter_count)};
    auto parts = self.ask_owners(
        [](const State::Owner& owner) { return owner.shard.rpc_async<&OptimizerShard::save>(); });
    for (size_t owner = 0; owner < parts.size(); ++owner) {
      const std::vector<size_t>& indices = self.owners[owner].indices;
      for (size_t i = 0; i < indices.size(); ++i) {
        checkpoint.parameters[indices[i]] = std::move(parts[owner].at(i));
      }
    }
    detail::write_checkpoint(path, checkpoint);
  });
}

void DistributedOptimizer::load(const std::filesystem::path& path) {
  State& self = state();
  detail::Checkpoint checkpoint;
  const auto staged = with_checkpoint_errors("load", path, [&] {
    checkpoint = detail::read_checkpoint(path);
    if (checkpoint.optimizer != self.optimizer_name) {
      throw std::runtime_error("it was saved with " + printable(checkpoint.optimizer) +
                               ", and this optimizer has " + self.optimizer_name);
    }
    if (checkpoint.parameters.size() != self.parameter_count) {
      throw std::runtime_error(c10::str("it has ", checkpoint.parameters.size(),
                                        " parameters, and this optimizer has ",
                                        self.parameter_count));
    }
    return self.ask_owners([&](const State::Owner& owner) {
      std::vector<SavedParameter> part;
      part.reserve(owner.indices.size());
      for (const size_t index : owner.indices) {
        part.push_back(std::move(checkpoint.parameters[index]));
      }
      return owner.shard.rpc_async<&OptimizerShard::stage>(std::move(part));
    });
  });

  auto next = staged.begin();
  self.ask_owners([&](const State::Owner& owner) {
    return owner.shard.rpc_async<&OptimizerShard::commit>(*next++);
  });
  const std::scoped_lock lock(self.mutex);
  self.settings.steps = checkpoint.steps;
  self.settings.learning_rate = checkpoint.learning_rate;
}

}  // namespace tensorcall
