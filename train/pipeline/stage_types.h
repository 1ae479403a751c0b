#pragma once

// What the compiled part of a Pipeline is told of the types that go through it. They are compared
// by their names on the wire.

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/bundle.h>

namespace tensorcall::detail {

struct StageSignature {
  std::vector<std::string> parameters;
  std::string result;
  /// The result's elements, if it is a tuple or a pair.
  std::vector<std::string> result_parts;
};

template <class T>
std::vector<std::string> tuple_part_names(const T* /*value*/) {
  return {};
}
template <class... Ts>
std::vector<std::string> tuple_part_names(const std::tuple<Ts...>* /*value*/) {
  return {wire_name<Ts>()...};
}
template <class A, class B>
std::vector<std::string> tuple_part_names(const std::pair<A, B>* /*value*/) {
  return {wire_name<A>(), wire_name<B>()};
}

template <class Signature>
const StageSignature& stage_signature() {
  using Result = typename Signature::Result;
  static_assert(!std::is_void_v<Result>, "tensorcall: a pipeline stage must return something");
  static_assert(check_sendable<Result>(), "tensorcall: a stage's result has no rpc::Codec");
  static const auto& signature = *[]<class... Ps>(TypeList<Ps...>) {
    return new StageSignature{{wire_name<Stored<Ps>>()...},
                              wire_name<Result>(),
                              tuple_part_names(static_cast<const Result*>(nullptr))};
  }(typename Signature::Parameters{});
  return signature;
}

struct LossFunction {
  const FunctionInfo& info;
  const StageSignature& signature;
};

template <auto F>
LossFunction loss_function() {
  static_assert(std::is_same_v<ResultOf<F>, at::Tensor>, "tensorcall: a loss must be a tensor");
  return {function_info<F>(), stage_signature<SignatureFor<F>>()};
}

/// What `whole` returns.
template <class T>
struct Whole {
  const T& value;
};

struct PipelineArgument {
  Bundle value;
  std::string type;
  bool is_cut;
};

template <class T>
void add_argument(std::vector<PipelineArgument>& arguments, const T& value, bool is_cut = true) {
  if constexpr (std::is_convertible_v<T, const char*>) {
    add_argument(arguments, std::string_view(value), is_cut);
  } else {
    const size_t references = arguments.empty() ? 0 : arguments.back().value.references.size();
    arguments.push_back({make_bundle([&](Writer& out) { write_stored(out, value); }, references),
                         cached_wire_name<Stored<T>>(), is_cut});
  }
}

template <class T>
void add_argument(std::vector<PipelineArgument>& arguments, const Whole<T>& argument) {
  add_argument(arguments, argument.value, /*is_cut=*/false);
}

template <class... Args>
std::vector<PipelineArgument> pipeline_arguments(const Args&... values) {
  std::vector<PipelineArgument> arguments;
  (add_argument(arguments, values), ...);
  return arguments;
}

}  // namespace tensorcall::detail
