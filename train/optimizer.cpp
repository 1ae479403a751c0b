#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include <c10/util/ScopeExit.h>

#include <tensorcall/rref/references.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/optim/load.h>
#include <tensorcall/train/optim/save.h>
#include <tensorcall/train/optimizer.h>

namespace tensorcall {
namespace {

using detail::GradientSurvey;
using detail::OptimizerShard;
using detail::Save;
using detail::ShardReport;
using detail::TrainingLayout;

/// Keeps the division finite. It is libtorch's, so that both clip alike.
constexpr double kNormEpsilon = 1e-6;

double checked_rate(double rate) {
  if (!std::isfinite(rate) || rate < 0) {
    throw UsageError(c10::str("a learning rate must be finite and not negative, but is ", rate));
  }
  return rate;
}

/// Throws if the reason why parameters have no gradient is a mistake in the program.
void check_passes(autograd::ContextId context, detail::BackwardTraces traces,
                  const std::vector<GradientSurvey>& owners) {
  bool any_has_gradient = false;
  bool any_is_left_out = false;
  for (const GradientSurvey& owner : owners) {
    traces.has_run |= owner.traces.has_run;
    traces.ended_at_result |= owner.traces.ended_at_result;
    traces.ended_at_copy |= owner.traces.ended_at_copy;
    any_has_gradient |= owner.has_gradient;
    any_is_left_out |= owner.is_trainable && !owner.has_gradient;
  }
  if (!traces.has_run) {
    throw UsageError(c10::str("no backward pass has run in autograd context ", context,
                              ", so a step would train nothing; call the context's backward()"));
  }
  if (any_is_left_out && (traces.ended_at_result || (traces.ended_at_copy && !any_has_gradient))) {
    throw UsageError(c10::str(
        "the forward pass ran before autograd context ", context,
        " was opened, so its gradients did not reach the parameters' owners; open the Context "
        "first, or detach() what was received outside it"));
  }
}

/// Returns the worker's entry, which is added if it is missing.
TrainingLayout::Worker& worker_in(TrainingLayout& layout, const WorkerInfo& info) {
  const auto found = std::ranges::find_if(
      layout.workers, [&](const auto& worker) { return worker.info.rank == info.rank; });
  return found != layout.workers.end() ? *found
                                       : layout.workers.emplace_back(TrainingLayout::Worker{info});
}

/// Names the parameters, and lists their modules in the order in which they first appear. `reports`
/// has one entry for each of the layout's workers.
void add_origins(TrainingLayout& layout, const std::vector<const ShardReport*>& reports) {
  std::vector<std::pair<const ShardReport*, const ShardReport::Origin*>> origins(
      layout.outline.parameters.size());
  for (size_t i = 0; i < reports.size(); ++i) {
    const std::vector<size_t>& places = layout.workers[i].parameters;
    for (size_t k = 0; k < places.size(); ++k) {
      origins[places[k]] = {reports[i], &reports[i]->origins.at(k)};
    }
  }
  std::vector<detail::ModuleLink> modules;
  const auto place_of = [&](const detail::ModuleLink& link) {
    const auto is_it = [&](const auto& other) { return detail::is_same_module(link, other); };
    const int64_t place = std::ranges::find_if(modules, is_it) - modules.begin();
    if (place == std::ssize(modules)) {
      modules.push_back(link);
      layout.outline.modules.push_back(link.type);
      TrainingLayout::Worker& host = worker_in(layout, link.weights.owner());
      host.modules.push_back(place);
      host.share.modules.push_back(link.weights);
    }
    return place;
  };
  for (size_t i = 0; i < origins.size(); ++i) {
    if (const auto [report, origin] = origins[i]; origin->model >= 0) {
      const auto& model = report->models.at(origin->model);
      std::ranges::for_each(model, place_of);
      layout.outline.parameters[i].module = place_of(model.at(origin->place));
      layout.outline.parameters[i].name = origin->name;
    }
  }
}

/// Each group's learning rate as a multiple of the first's. It is empty if the first's is zero and
/// another's is not.
std::vector<double> rate_ratios(const std::vector<ShardReport>& reports) {
  std::vector<double> ratios(reports.front().rates.size(), 1);
  std::optional<double> first;
  for (size_t group = 0; group < ratios.size(); ++group) {
    for (const ShardReport& report : reports) {
      const std::optional<double> rate = report.rates.at(group);
      first = first ? first : rate;
      if (rate && rate != first) {
        if (*first == 0) {
          return {};
        }
        ratios[group] = *rate / *first;
      }
    }
  }
  return ratios;
}

}  // namespace

struct DistributedOptimizer::State {
  struct Settings {
    int64_t steps = 0;
    std::optional<double> learning_rate;
    std::optional<double> max_norm;
  };

  /// Steps, saves and loads run in the turn of this, so each finds all owners at the same step.
  struct Turn {
    Future<void> background_save = {};

    void wait_for_background_save() {
      if (background_save.valid()) {
        std::exchange(background_save, {}).state()->wait_until(detail::kNoDeadline);
      }
    }
  };

  /// Calls `ask(worker)`, which returns a future, for all owners at once.
  template <class Ask>
  auto ask_owners(Ask ask) const {
    std::vector<std::invoke_result_t<Ask, const TrainingLayout::Worker&>> answers;
    for (const TrainingLayout::Worker& worker : layout.workers) {
      if (!worker.parameters.empty()) {
        answers.push_back(ask(worker));
      }
    }
    return detail::settle_all(answers);
  }

  template <auto Method, class... Args>
  auto call_shards(const Args&... arguments) const {
    return ask_owners([&](const TrainingLayout::Worker& owner) {
      return owner.share.shard.rpc_async<Method>(arguments...);
    });
  }

  Settings current_settings() {
    const std::scoped_lock lock(mutex);
    return settings;
  }

  void check_rates_can_be_set() const {
    if (ratios.empty()) {
      throw UsageError(
          "the other groups' learning rates follow the first's, so its options need one above 0");
    }
  }

  /// Counts a step, and returns each group's learning rate unless those are the options' own.
  std::vector<double> begin_step() {
    const std::scoped_lock lock(mutex);
    std::vector<double> rates;
    if (const auto rate =
            schedule ? checked_rate(schedule(settings.steps)) : settings.learning_rate) {
      check_rates_can_be_set();
      for (const double ratio : ratios) {
        rates.push_back(*rate * ratio);
      }
    }
    ++settings.steps;
    return rates;
  }

  Save begin_save(Turn& held, const std::filesystem::path& path, const CheckpointValues& values,
                  Save::Style style) {
    held.wait_for_background_save();
    detail::Checkpoint contents = layout.outline;
    const Settings current = current_settings();
    contents.steps = current.steps;
    contents.learning_rate = current.learning_rate;
    return {layout, std::move(contents), path, values, style};
  }

  RRef<Turn> turn;
  TrainingLayout layout;
  std::vector<double> ratios;

  /// Guards what follows it. The rest does not change after construction.
  std::mutex mutex;
  Settings settings;
  Schedule schedule;
};

DistributedOptimizer::DistributedOptimizer(const std::vector<ParameterGroup>& groups)
    : state_(std::make_unique<State>()) {
  TrainingLayout& layout = state_->layout;
  std::vector<RRef<at::Tensor>> parameters;
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    if (groups[i].type_->name != groups.front().type_->name) {
      throw UsageError(c10::str("all groups need options of one type, but group 0 has ",
                                groups.front().type_->name, " and group ", i, " has ",
                                groups[i].type_->name));
    }
    parameters.insert(parameters.end(), groups[i].parameters_.begin(), groups[i].parameters_.end());
    layout.outline.parameters.resize(parameters.size(), {.group = i});
  }
  if (parameters.empty()) {
    throw UsageError("a DistributedOptimizer needs at least one parameter");
  }
  const detail::OptimizerType& type = *groups.front().type_;
  layout.outline.optimizer = type.name;
  detail::owner_of(parameters.front().target().handle);  // This refuses an empty reference.
  const auto& agent = parameters.front().target().handle->agent();
  layout.driver = detail::make_local_ref(*agent, detail::make_value<State::Turn>());
  // Whoever has the turn is bounded by the timeouts of its own calls.
  state_->turn = RRef<State::Turn>(layout.driver).with_timeout(Duration::zero());
  worker_in(layout, state_->turn.owner());
  for (size_t i = 0; i < parameters.size(); ++i) {
    worker_in(layout, parameters[i].owner()).parameters.push_back(i);
  }

  const auto reports = state_->ask_owners([&](const TrainingLayout::Worker& owner) {
    std::vector<std::vector<detail::NumberedParameter>> owned(groups.size());
    for (const size_t index : owner.parameters) {
      owned[layout.outline.parameters[index].group].push_back(
          {static_cast<int64_t>(index), parameters[index]});
    }
    auto call =
        detail::Call::function(agent, owner.info, type.constructor, detail::CallStyle::Async);
    call.arguments().write(owned);
    for (const ParameterGroup& group : groups) {
      group.write_options_(call.arguments());
    }
    return Future<ShardReport>(std::move(call).send(&detail::decode_value<ShardReport>));
  });
  std::vector<const ShardReport*> by_worker;
  auto next = reports.begin();
  for (TrainingLayout::Worker& worker : layout.workers) {
    by_worker.push_back(worker.parameters.empty() ? nullptr : &*next++);
    if (by_worker.back() != nullptr) {
      worker.share.shard = by_worker.back()->shard;
    }
  }
  add_origins(layout, by_worker);
  state_->ratios = rate_ratios(reports);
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
  const autograd::Scope scope(self.layout.driver->agent(), context);
  // The owners are asked beforehand only if this worker has not seen a sound backward pass itself.
  const detail::BackwardTraces traces = detail::backward_traces(context);
  if (!traces.has_run || traces.ended_at_result || traces.ended_at_copy) {
    check_passes(context, traces, self.call_shards<&OptimizerShard::survey>());
  }
  double scale = 1;
  if (const auto max_norm = self.current_settings().max_norm) {
    const double norm = gradient_norm(context);
    if (!std::isfinite(norm)) {
      throw Error(c10::str("the gradients' norm is ", norm,
                           ", so they cannot be clipped; no weight has changed"));
    }
    scale = std::min(1.0, *max_norm / (norm + kNormEpsilon));
  }

  const auto surveys = self.turn.with_local([&](State::Turn& /*held*/) {
    return self.call_shards<&OptimizerShard::step>(self.begin_step(), scale);
  });
  check_passes(context, traces, surveys);
}

int64_t DistributedOptimizer::steps() const {
  return state().current_settings().steps;
}

void DistributedOptimizer::set_learning_rate(double rate) {
  state().check_rates_can_be_set();
  const std::scoped_lock lock(state_->mutex);
  state_->settings.learning_rate = checked_rate(rate);
  state_->schedule = nullptr;
}

void DistributedOptimizer::set_schedule(Schedule schedule) {
  if (!schedule) {
    throw UsageError("set_schedule was given no function; set_learning_rate ends a schedule");
  }
  state().check_rates_can_be_set();
  const std::scoped_lock lock(state_->mutex);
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
  const autograd::Scope scope(state().layout.driver->agent(), context);
  const auto squares = state_->call_shards<&OptimizerShard::squared_gradient_norm>();
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void DistributedOptimizer::save(const std::filesystem::path& path,
                                const CheckpointValues& values) const {
  // Steps go on while the file is written. A later save must wait, or this one could replace it.
  const Promise<void> written;
  const auto let_others_in = c10::make_scope_exit([&] { written.set_value(); });
  Save save = state().turn.with_local([&](State::Turn& held) {
    Save begun = state_->begin_save(held, path, values, Save::Style::Blocking);
    held.background_save = written.get_future();
    return begun;
  });
  save.finish();
}

Future<void> DistributedOptimizer::save_async(const std::filesystem::path& path,
                                              const CheckpointValues& values) const {
  State& self = state();
  RRef<Save> save;
  const Future<void> finished = self.turn.with_local([&](State::Turn& held) {
    save = RRef<Save>(detail::make_local_ref(
        *self.layout.driver->agent(),
        detail::make_value<Save>(self.begin_save(held, path, values, Save::Style::Background))));
    // As a call it runs on the pool, and a shutdown waits for it.
    return held.background_save =
               save.with_timeout(Duration::zero()).rpc_async<&Save::finish_in_background>();
  });
  return finished.then([save](const Future<void>& done) {
    done.get();
    save.local_value().rethrow();
  });
}

CheckpointValues DistributedOptimizer::load(const std::filesystem::path& path) {
  State& self = state();
  return self.turn.with_local([&](State::Turn& held) {
    held.wait_for_background_save();
    detail::LoadedProgress progress = detail::load_checkpoint(self.layout, path);
    const std::scoped_lock lock(self.mutex);
    self.settings.steps = progress.steps;
    self.settings.learning_rate = progress.learning_rate;
    return std::move(progress.values);
  });
}

}  // namespace tensorcall
