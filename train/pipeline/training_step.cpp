#include <deque>
#include <mutex>

#include <ATen/ops/full_like.h>

#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/train/ddp/replica.h>
#include <tensorcall/train/pipeline/graph_cut.h>
#include <tensorcall/train/pipeline/recomputation.h>
#include <tensorcall/train/pipeline/schedule.h>
#include <tensorcall/train/pipeline/training_step.h>

namespace tensorcall::detail {

class StepLease;

struct StepPlan {
  OneForwardOneBackward schedule;
  bool recompute = false;
};

struct TrainingPiece {
  int64_t index = 0;
  /// What its loss is multiplied by.
  double weight = 1;
  MicroBatch batch;
};

struct PieceResult {
  double loss = 0;
  CutGradients gradients;
};

using PieceAnswer = std::variant<PieceResult, StageFault>;

/// One stage's part in one step. Each micro-batch is a coroutine that waits for its two slots of
/// the schedule, so the stage's passes run one at a time and in the same order in every run.
///
/// `mutex_` guards the members that follow it.
class StageStep {
 public:
  StageStep(RRef<PipelineStage> stage, StepPlan plan, RRef<StepLease> next)
      : stage_(std::move(stage)),
        plan_(plan),
        slots_(plan.schedule.slots()),
        next_(std::move(next)) {
    open_slots_through(0);
  }

  static Future<PieceAnswer> train(std::shared_ptr<StageStep> self, TrainingPiece piece);

  /// Ends the step here and on all later stages. Only the first failure counts, and is returned.
  std::exception_ptr fail(std::exception_ptr failure);

 private:
  /// What a micro-batch keeps between its forward and its backward pass.
  struct Activations {
    GraphInputs inputs;
    GraphOutputs outputs;
    /// With recomputation it keeps these in place of the graph.
    std::optional<Recomputation> recomputation;
    MicroBatch input;
  };

  bool is_last() const { return plan_.schedule.stages_left == 1; }
  Future<void> slot(int64_t number) const { return slots_.at(number).get_future(); }
  void open_slots_through(int64_t last);
  void throw_if_failed();

  MicroBatch forward(MicroBatch batch, Activations& held) const;
  MicroBatch record_forward(MicroBatch batch, Activations& held) const;
  Future<PieceAnswer> pass_on(TrainingPiece piece);
  CutGradients backward(int64_t index, CutGradients gradients, Activations held) const;

  const RRef<PipelineStage> stage_;
  const StepPlan plan_;
  const std::vector<Promise<void>> slots_;

  std::mutex mutex_;
  int64_t open_slots_ = 0;
  std::exception_ptr failure_;
  RRef<StepLease> next_;
};

/// Keeps a stage's step going. Only the stage before it, or the driver, holds a reference. If that
/// one fails or dies, the micro-batches that wait here for a later one therefore end too.
class StepLease {
 public:
  StepLease(RRef<PipelineStage> stage, StepPlan plan, RRef<StepLease> next)
      : step(std::make_shared<StageStep>(std::move(stage), plan, std::move(next))) {}
  StepLease(const StepLease&) = delete;
  StepLease& operator=(const StepLease&) = delete;
  ~StepLease() {
    step->fail(std::make_exception_ptr(CancelledError("the pipeline's step has ended")));
  }

  const std::shared_ptr<StageStep> step;

 private:
  const std::shared_ptr<Runtime> agent_ = scope_agent();
  const Spinner::Patience patience_{agent_->pool_spinner()};
};

/// It is not a method of the lease, because a method keeps its object alive until it has answered.
Future<PieceAnswer> train_piece(RRef<StepLease> lease, TrainingPiece piece) {
  return StageStep::train(lease.local_value().step, std::move(piece));
}

namespace {

/// A piece is unanswered until later ones have arrived, so it must not wait for room in the window.
/// The schedule bounds how many there are.
Future<PieceAnswer> send_piece(const RRef<StepLease>& lease, TrainingPiece piece) {
  const c10::NoGradGuard unrecorded;
  return Future<PieceAnswer>(call_function<&train_piece>(
      lease.target().handle->agent(), lease.owner(), CallStyle::Barrier, lease, std::move(piece)));
}

/// Waits for the first piece, and throws as soon as any fails. One that has not reached its stage
/// would leave the pieces before it waiting there.
PieceAnswer first_answer(const std::deque<Future<PieceAnswer>>& pieces) {
  const auto decided = std::make_shared<FutureState>();
  for (const Future<PieceAnswer>& piece : pieces) {
    const bool is_first = &piece == &pieces.front();
    piece.state()->on_done([decided, is_first, state = piece.state().get()] {
      if (const std::exception_ptr error = state->error()) {
        decided->set_error(error);
      } else if (is_first) {
        decided->set_value({});
      }
    });
  }
  decided->value();
  return pieces.front().get();
}

RRef<StepLease> begin_step(const std::vector<RRef<PipelineStage>>& stages, int64_t micro_batches,
                           bool recompute) {
  RRef<StepLease> next;
  for (int64_t left = 1; left <= std::ssize(stages); ++left) {
    const RRef<PipelineStage>& stage = stages[stages.size() - left];
    Creation creation(
        stage.target().handle->agent(), stage.owner(),
        constructor_info<StepLease, RRef<PipelineStage>, StepPlan, RRef<StepLease>>());
    write_constructor_arguments(creation.arguments(), stage,
                                StepPlan{{micro_batches, left}, recompute}, std::as_const(next));
    next = RRef<StepLease>(std::move(creation).send());
  }
  return next;
}

}  // namespace

Future<PieceAnswer> StageStep::train(std::shared_ptr<StageStep> self, TrainingPiece piece) {
  const OneForwardOneBackward& schedule = self->plan_.schedule;
  const int64_t index = piece.index;
  std::exception_ptr failure;
  try {
    co_await self->slot(schedule.forward_slot(index));
    self->throw_if_failed();
    Activations held;
    piece.batch = self->forward(std::move(piece.batch), held);
    const Future<PieceAnswer> rest = self->pass_on(std::move(piece));
    self->open_slots_through(schedule.forward_slot(index) + 1);

    // A fault must not wait for a slot, which may be behind a micro-batch that will never come.
    PieceAnswer answer;
    try {
      answer = co_await rest;
    } catch (const Error&) {
      answer = answer_or_fault(rest);
    }
    if (auto* fault = std::get_if<StageFault>(&answer)) {
      std::rethrow_exception(std::make_exception_ptr(std::move(*fault)));
    }
    co_await self->slot(schedule.backward_slot(index));
    self->throw_if_failed();
    auto& [loss, gradients] = std::get<PieceResult>(answer);
    gradients = self->backward(index, std::move(gradients), std::move(held));
    self->open_slots_through(schedule.backward_slot(index) + 1);
    co_return answer;
  } catch (...) {
    failure = self->fail(std::current_exception());
  }
  try {
    std::rethrow_exception(failure);
  } catch (const StageFault& fault) {
    co_return fault;
  }
}

std::exception_ptr StageStep::fail(std::exception_ptr failure) {
  RRef<StepLease> next;
  {
    const std::scoped_lock lock(mutex_);
    failure = failure_ = failure_ ? failure_ : failure;
    std::swap(next, next_);
  }
  open_slots_through(std::ssize(slots_));
  return failure;
}

void StageStep::open_slots_through(int64_t last) {
  const int64_t end = std::min(last + 1, std::ssize(slots_));
  std::unique_lock lock(mutex_);
  const int64_t first = std::exchange(open_slots_, std::max(open_slots_, end));
  lock.unlock();
  for (int64_t number = first; number < end; ++number) {
    slots_[number].set_value();
  }
}

void StageStep::throw_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

MicroBatch StageStep::forward(MicroBatch batch, Activations& held) const {
  if (!plan_.recompute) {
    return record_forward(std::move(batch), held);
  }
  const auto generators = Recomputation::lock_generators();
  stage_.local_value().with_module([&](const torch::nn::Module& module) {
    if (is_last()) {  // Its backward pass comes next, so there is nothing to gain.
      batch = record_forward(std::move(batch), held);
      return;
    }
    held.input = batch;
    for (at::Tensor* tensor : tensors_of(batch)) {  // The module may change its inputs in place.
      if (tensor->defined()) {
        *tensor = tensor->detach().clone().requires_grad_(tensor->requires_grad());
      }
    }
    // The graph tells which outputs need gradients, and is dropped at once.
    Activations dropped;
    held.recomputation.emplace(module, [&] { batch = record_forward(std::move(batch), dropped); });
  });
  return batch;
}

MicroBatch StageStep::record_forward(MicroBatch batch, Activations& held) const {
  const c10::AutoGradMode recording(true);
  held.inputs.attach(batch);
  batch = stage_.local_value().forward(std::move(batch));
  held.outputs.detach(batch);
  return batch;
}

Future<PieceAnswer> StageStep::pass_on(TrainingPiece piece) {
  if (!is_last()) {
    std::unique_lock lock(mutex_);
    const RRef<StepLease> next = next_;
    lock.unlock();
    throw_if_failed();
    return send_piece(next, std::move(piece));
  }
  const at::Tensor& loss = piece.batch.value.tensors.at(0);
  if (!loss.requires_grad()) {
    throw UsageError("the loss has no graph: it depends on nothing that requires gradients");
  }
  const Promise<PieceAnswer> seed;
  seed.set_value(PieceResult{loss.item<double>() * piece.weight,
                             {PortableTensor{at::full_like(loss.detach(), piece.weight)}}});
  return seed.get_future();
}

CutGradients StageStep::backward(int64_t index, CutGradients gradients, Activations held) const {
  // A replicated stage averages its gradients once, with the last micro-batch.
  const AccumulatingPasses accumulating(index + 1 < plan_.schedule.micro_batches);
  const auto run = [&] { held.outputs.backward(std::move(gradients)); };
  auto generators = held.recomputation ? Recomputation::lock_generators() : Recomputation::Lock();
  stage_.local_value().with_module([&](const torch::nn::Module& /*module*/) {
    if (held.recomputation) {
      held.recomputation->replay(
          std::move(generators), [&] { record_forward(std::move(held.input), held); }, run);
    } else {
      run();
    }
  });
  return held.inputs.take_gradients();
}

double run_training_step(const std::vector<RRef<PipelineStage>>& stages,
                         std::vector<MicroBatch> pieces, const std::vector<double>& weights,
                         bool recompute) {
  RRef<StepLease> lease = begin_step(stages, std::ssize(pieces), recompute);
  GraphOutputs inputs;
  PieceResult total;
  std::deque<Future<PieceAnswer>> pending;
  try {
    // One more than the first stage holds, so that it never waits for the next.
    const size_t window = stages.size() + 1;
    for (size_t sent = 0; sent < pieces.size() || !pending.empty();) {
      if (sent < pieces.size() && pending.size() < window) {
        inputs.detach(pieces[sent]);
        pending.push_back(send_piece(
            lease, {static_cast<int64_t>(sent), weights.at(sent), std::move(pieces[sent])}));
        ++sent;
        continue;
      }
      PieceAnswer answer = first_answer(pending);
      pending.pop_front();
      if (const auto* fault = std::get_if<StageFault>(&answer)) {
        fault->rethrow();
      }
      auto& [loss, gradients] = std::get<PieceResult>(answer);
      total.loss += loss;
      std::ranges::move(gradients, std::back_inserter(total.gradients));
    }
  } catch (...) {
    lease = {};
    for (const Future<PieceAnswer>& piece : pending) {
      piece.state()->wait_until(kNoDeadline);
    }
    throw;
  }
  inputs.backward(std::move(total.gradients));
  return total.loss;
}

void add_training_step_functions(Registry& registry) {
  registry.add<&train_piece>()
      .add_constructor<StepLease, RRef<PipelineStage>, StepPlan, RRef<StepLease>>();
}

}  // namespace tensorcall::detail
