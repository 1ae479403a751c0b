#include <algorithm>
#include <numeric>
#include <set>

#include <tensorcall/train/pipeline/wiring.h>

namespace tensorcall::detail {
namespace {

/// Returns how many of the first parameters of `next` the result of `before` fills.
size_t parameters_filled(const StageSignature& before, const StageSignature& next,
                         const std::string& next_name) {
  if (!next.parameters.empty() && next.parameters.front() == before.result) {
    return 1;
  }
  const std::vector<std::string>& parts = before.result_parts;
  if (!parts.empty() && parts.size() <= next.parameters.size() &&
      std::equal(parts.begin(), parts.end(), next.parameters.begin())) {
    return parts.size();
  }
  throw UsageError(
      next_name + " takes (" + join(next.parameters) +
      "), which does not start with what the stage before it returns: " + before.result);
}

void check_argument(c10::ArrayRef<PipelineArgument> arguments, size_t place,
                    const std::string& wanted, const std::string& taker) {
  if (place >= arguments.size()) {
    throw UsageError(c10::str(taker, " wants argument ", place, " of the pipeline, a ", wanted,
                              ", and the stages are given only ", arguments.size()));
  }
  if (arguments[place].type != wanted) {
    throw UsageError(c10::str(taker, " wants argument ", place, " of the pipeline to be ", wanted,
                              ", and it is ", arguments[place].type));
  }
}

}  // namespace

void Wiring::add_stage(const StageSignature& signature,
                       std::optional<std::vector<uint64_t>> side_inputs) {
  const std::string name = c10::str("stage ", stages_.size());
  if (signature.parameters.empty()) {
    throw UsageError(name + " has a forward that takes nothing");
  }
  const size_t filled =
      stages_.empty() ? 1 : parameters_filled(*stages_.back().signature, signature, name);
  const size_t open = signature.parameters.size() - filled;
  if (!side_inputs) {
    side_inputs.emplace(open);
    std::iota(side_inputs->begin(), side_inputs->end(), 1);
  } else if (side_inputs->size() != open) {
    throw UsageError(c10::str(name, " has ", open, " parameters for side inputs, and is given ",
                              side_inputs->size()));
  }
  std::set<uint64_t> distinct(side_inputs->begin(), side_inputs->end());
  if (distinct.size() != open || (stages_.empty() && distinct.contains(0))) {
    throw UsageError(name + " would get one argument twice");
  }
  stages_.push_back({&signature, std::move(*side_inputs)});
}

std::vector<uint64_t> Wiring::wanted_after(size_t stage) const {
  std::set<uint64_t> wanted;
  while (++stage < stages_.size()) {
    wanted.insert(side_inputs(stage).begin(), side_inputs(stage).end());
  }
  return {wanted.begin(), wanted.end()};
}

void Wiring::check_call(const std::vector<PipelineArgument>& arguments,
                        const std::string& result) const {
  if (const std::string& returned = stages_.back().signature->result; returned != result) {
    throw UsageError("the last stage returns " + returned + ", not " + result +
                     "; name its type, as in forward<Result>(...)");
  }
  check_inputs(arguments);
}

size_t Wiring::check_call(const std::vector<PipelineArgument>& arguments,
                          const LossFunction& loss) const {
  const std::string name = "the loss " + loss.info.name;
  const std::vector<std::string>& parameters = loss.signature.parameters;
  const size_t filled = parameters_filled(*stages_.back().signature, loss.signature, name);
  const size_t targets = parameters.size() - filled;
  if (arguments.size() <= targets) {
    throw UsageError(c10::str(name, " wants ", targets, " arguments after the batch, and is given ",
                              arguments.size() - 1));
  }
  const size_t inputs = arguments.size() - targets;
  check_inputs({arguments.data(), inputs});
  for (size_t i = 0; i < targets; ++i) {
    check_argument(arguments, inputs + i, parameters[filled + i], name);
  }
  return targets;
}

void Wiring::check_inputs(c10::ArrayRef<PipelineArgument> inputs) const {
  check_argument(inputs, 0, stages_.front().signature->parameters.front(), "stage 0");
  std::set<uint64_t> used{0};
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    const auto& [signature, places] = stages_[stage];
    auto parameter = signature->parameters.end() - std::ssize(places);
    for (const uint64_t place : places) {
      check_argument(inputs, place, *parameter++, c10::str("stage ", stage));
      used.insert(place);
    }
  }
  for (size_t place = 0; place < inputs.size(); ++place) {
    if (!used.contains(place)) {
      throw UsageError(c10::str("no stage takes argument ", place, " of the pipeline"));
    }
  }
}

}  // namespace tensorcall::detail
