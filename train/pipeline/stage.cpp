#include <algorithm>

#include <tensorcall/rref/references.h>
#include <tensorcall/train/pipeline/stage.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

constexpr Function<"pipeline.make_stage", PipelineStage(PipelineStage::Place)> make_stage;

/// Runs a module's forward, or a loss, on this thread and with its tensors on `device`.
Bundle call_on_bundles(const Handler& handler, void* object, std::vector<Bundle> arguments,
                       c10::Device device, size_t first_reference) {
  for (Bundle& argument : arguments) {
    for (at::Tensor& tensor : argument.tensors) {
      if (tensor.defined() && tensor.device() != device) {
        tensor = tensor.to(device, /*non_blocking=*/!device.is_cpu());
      }
    }
  }
  Reader in = open_bundle(join_bundles(std::move(arguments)));
  const Outcome outcome = handler.run(object, in);
  const Value& result = outcome.deferred ? outcome.deferred->value() : outcome.value;
  return make_bundle([&](Writer& out) { result.type->encode(out, result.object.get()); },
                     first_reference);
}

const Handler& find_loss(const Registry& functions, const LossCall& loss) try {
  return functions.find(loss.id, loss.signature_hash);
} catch (const ProtocolError& error) {
  throw UsageError("the last stage cannot run the loss " + printable(loss.name) + ": " +
                   error.what());
}

void check_loss(const LossCall& loss, const at::Tensor& value) {
  if (!value.defined() || value.numel() != 1 || !value.is_floating_point()) {
    throw UsageError("the loss " + printable(loss.name) + " must return one real number, not " +
                     (value.defined() ? dtype_and_shape(info_of("", value)) : "nothing"));
  }
}

size_t first_free_reference(const MicroBatch& batch) {
  size_t first = 0;
  const auto pass = [&](const Bundle& bundle) {
    first = std::max(first, bundle.references.size());
  };
  std::ranges::for_each(batch.side_inputs, pass);
  if (batch.loss) {
    std::ranges::for_each(batch.loss->targets, pass);
  }
  return first;
}

}  // namespace

void StageFault::rethrow() const {
  std::rethrow_exception(failure.to_exception("a pipeline stage", worker));
}

void keep_side_inputs(MicroBatch& batch, const std::vector<uint64_t>& places) {
  for (size_t place = 0; place < batch.side_inputs.size(); ++place) {
    if (std::ranges::find(places, place) == places.end()) {
      batch.side_inputs[place] = {};
    }
  }
}

void PipelineStage::add_to(Registry& registry) {
  registry.add<make_stage>([functions = std::make_shared<const Registry>(registry)](Place place) {
    return PipelineStage(std::move(place), functions);
  });
  registry.add<&PipelineStage::run>();
}

RRef<PipelineStage> PipelineStage::make(const Place& place) {
  Creation creation(place.module.target().handle->agent(), place.module.owner(),
                    function_info<make_stage>());
  creation.arguments().write(place);
  return RRef<PipelineStage>(std::move(creation).send());
}

Future<PipelineStage::Ending> PipelineStage::run(MicroBatch input) const {
  MicroBatch output = forward(std::move(input));
  if (place_.next.valid()) {
    return place_.next.rpc_async<&PipelineStage::run>(std::move(output))
        .then(&answer_or_fault<Ending>);
  }
  const Promise<Ending> kept;
  kept.set_value(
      RRef<Bundle>(make_local_ref(*scope_agent(), make_value<Bundle>(std::move(output.value)))));
  return kept.get_future();
}

void PipelineStage::with_module(c10::function_ref<void(torch::nn::Module&)> use) const {
  const ModuleWeights& link = place_.module.local_value();
  link.with_object([&](void* object) { use(link.type().as_module(object)); });
}

MicroBatch PipelineStage::forward(MicroBatch batch) const {
  const ModuleWeights& link = place_.module.local_value();
  const FunctionInfo& method = link.type().forward;
  const size_t first_reference = first_free_reference(batch);
  std::vector<Bundle> arguments;
  arguments.push_back(std::move(batch.value));
  for (const uint64_t place : place_.side_inputs) {
    arguments.push_back(batch.side_inputs.at(place));
  }
  keep_side_inputs(batch, place_.passed_on);

  link.with_object([&](void* object) {
    const c10::Device device = device_of(link.type().as_module(object));
    batch.value = call_on_bundles(functions_->find(method.id, method.signature_hash), object,
                                  std::move(arguments), device, first_reference);
    if (batch.loss && !place_.next.valid()) {
      LossCall loss = *std::exchange(batch.loss, {});
      loss.targets.insert(loss.targets.begin(), std::move(batch.value));
      batch.value = call_on_bundles(find_loss(*functions_, loss), nullptr, std::move(loss.targets),
                                    device, 0);
      check_loss(loss, batch.value.tensors.at(0));
    }
    // The result outlives the module's turn, and its next forward may write to the same memory.
    for (at::Tensor& tensor : batch.value.tensors) {
      if (tensor.defined() && !is_exclusive(tensor)) {
        tensor = tensor.clone();
      }
    }
  });
  return batch;
}

}  // namespace tensorcall::detail
