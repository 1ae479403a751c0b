#pragma once

// Concurrent calls of one function, stacked, run once and split. See docs/batching.md.

#include <cstdint>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/agent/typed/tensors_within.h>

namespace tensorcall {

/// A batch runs as soon as it meets either bound, and the batch before it has ended.
struct BatchOptions {
  /// The most calls in a batch. At least 1.
  int64_t max_size = 32;
  /// How long a call waits for others. With zero, a batch is the calls that are there already.
  Duration max_delay = std::chrono::milliseconds(1);
};

namespace detail {

/// What compiled code needs to know of a batched function.
struct BatchFunction {
  /// Takes the tuple of the arguments.
  std::function<Value(const Value& arguments)> run;
  bool (*alike)(const Value& arguments, const Value& others);
  std::vector<at::Tensor*> (*argument_tensors)(const Value& arguments);
  std::vector<at::Tensor*> (*result_tensors)(const Value& result);
};

template <class T>
std::vector<at::Tensor*> tensors_of([[maybe_unused]] const Value& value) {
  std::vector<at::Tensor*> found;
  if constexpr (!std::is_void_v<T>) {
    find_tensors(value.as<T>(), found);
  }
  return found;
}

template <class R, class... Ps, class Body>
BatchFunction batch_function(Body body, TypeList<Ps...> /*parameters*/) {
  using Arguments = std::tuple<Stored<Ps>...>;
  static_assert(contents_of<Arguments>().tensors,
                "tensorcall: a batched function needs a tensor among its arguments");
  static_assert(!contents_of<R>().others,
                "tensorcall: only tensors can be split, so a batched function returns tensors, "
                "alone or in structs and containers, or nothing");
  return {
      [body = std::make_shared<Body>(std::move(body))](const Value& arguments) {
        return capture_result(
            [&]() -> R { return std::apply(*body, std::move(arguments.as<Arguments>())); });
      },
      [](const Value& a, const Value& b) { return alike(a.as<Arguments>(), b.as<Arguments>()); },
      &tensors_of<Arguments>, &tensors_of<R>};
}

/// The compiled part of a Batcher. Any thread may call any method.
class BatchQueue {
 public:
  /// Who adds to the queue. A handler's call is dropped once its caller has given up on it. Other
  /// code may be doing work that is meant to outlive the call that started it.
  enum class Source : uint8_t { Handler, Other };

  BatchQueue(BatchOptions options, BatchFunction function, Source source);
  BatchQueue(const BatchQueue&) = delete;
  BatchQueue& operator=(const BatchQueue&) = delete;
  ~BatchQueue();

  FuturePtr add(Value arguments) const;
  void set_max_size(int64_t max_size) const;

 private:
  class Core;
  std::shared_ptr<Core> core_;
};

template <auto F>
struct BatchedEntry {
  using Signature = SignatureFor<F>;

  static void add(Registry& registry, const BatchOptions& options) {
    static_assert(!std::is_class_v<decltype(F)>,
                  "tensorcall: a Function needs add_batched<f>(options, body)");
    add(registry, options, F);
  }

  template <class Body>
  static void add(Registry& registry, const BatchOptions& options, Body body) {
    static_assert(std::is_void_v<typename Signature::Class>,
                  "tensorcall: a method batches its calls with an rpc::Batcher");
    using R = typename Signature::Returned;
    using Parameters = typename Signature::Parameters;
    const auto enqueue = [queue = std::make_shared<BatchQueue>(
                              options, batch_function<R>(std::move(body), Parameters{}),
                              BatchQueue::Source::Handler)]<class... Ts>(Ts... arguments) {
      return Future<R>(queue->add(make_value<std::tuple<Ts...>>(std::move(arguments)...)));
    };
    registry.add<F>(enqueue);
  }
};

}  // namespace detail

template <class Signature>
class Batcher;

/// Gathers calls, stacks their tensors along a new first dimension, runs a body once, and gives
/// each call its row of the result. Any thread may use it, and a deferred method can return or
/// await what it gives.
///
/// Calls share a batch if their tensors have the same shapes and dtypes, their other arguments are
/// equal, and their modes (grad, inference and autocast) and autograd context are the same.
template <class R, class... Ps>
class Batcher<R(Ps...)> {
 public:
  /// `body` has this signature. It runs on a pool thread, one batch at a time on each agent, and
  /// takes no turn at any object. It must not wait for a call to this batcher.
  template <class Body>
  Batcher(const BatchOptions& options, Body body)
      : queue_(options, detail::batch_function<R>(std::move(body), detail::TypeList<Ps...>{}),
               detail::BatchQueue::Source::Other) {}

  /// Fails the calls that wait with a CancelledError, and waits for a running body to return.
  ~Batcher() = default;

  /// Adds a call, with copies of the tensors that the caller keeps. Throws a UsageError if no agent
  /// is running.
  Future<R> operator()(detail::Stored<Ps>... arguments) const {
    using Arguments = std::tuple<detail::Stored<Ps>...>;
    return Future<R>(queue_.add(detail::make_value<Arguments>(std::move(arguments)...)));
  }

  /// Calls that already wait get the new size too, and so do not wait for a caller that has left.
  void set_max_size(int64_t max_size) { queue_.set_max_size(max_size); }

 private:
  detail::BatchQueue queue_;
};

}  // namespace tensorcall
