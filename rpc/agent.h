#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <tensorcall/agent/calls/call.h>
#include <tensorcall/agent/group/gather.h>
#include <tensorcall/agent/runtime/stats.h>
#include <tensorcall/agent/typed/constructor.h>
#include <tensorcall/coordination/broadcast.h>
#include <tensorcall/coordination/names.h>
#include <tensorcall/coordination/queue.h>
#include <tensorcall/coordination/stream.h>
#include <tensorcall/rref/rref.h>

namespace tensorcall {

/// All that can be done with a worker except stopping it. Any thread may use it.
class AgentView {
 public:
  explicit AgentView(std::shared_ptr<detail::Runtime> core) : core_(std::move(core)) {}

  /// Runs `F(arguments...)` on a worker and waits for its result.
  template <auto F, class... Args>
  detail::ResultOf<F> rpc_sync(const Target& target, Args&&... arguments) const {
    return detail::take_result<detail::ResultOf<F>>(detail::call_function<F>(
        core(), target, detail::CallStyle::Blocking, std::forward<Args>(arguments)...));
  }

  /// Starts `F(arguments...)` on a worker. The arguments may be changed as soon as this returns.
  template <auto F, class... Args>
  Future<detail::ResultOf<F>> rpc_async(const Target& target, Args&&... arguments) const {
    return Future<detail::ResultOf<F>>(detail::call_function<F>(
        core(), target, detail::CallStyle::Async, std::forward<Args>(arguments)...));
  }

  /// Starts `F(arguments...)` on a worker and leaves the result there. The timeout covers the
  /// delivery of the request, not the work.
  template <auto F, class... Args>
  RRef<detail::ResultOf<F>> remote(const Target& target, Args&&... arguments) const {
    static_assert(!detail::kIsStream<detail::ResultOf<F>>,
                  "tensorcall: call a stream with rpc_stream");
    return RRef<detail::ResultOf<F>>(create<F>(target, std::forward<Args>(arguments)...));
  }

  /// Starts a function that returns a Stream, and returns the stream of its values. The timeout
  /// applies to each value.
  template <auto F, class... Args>
  detail::ResultOf<F> rpc_stream(const Target& target, Args&&... arguments) const {
    static_assert(detail::kIsStream<detail::ResultOf<F>>,
                  "tensorcall: rpc_stream needs a function that returns a Stream");
    return detail::ResultOf<F>::open(
        {create<F>(target, std::forward<Args>(arguments)...), target.timeout},
        detail::function_info<F>());
  }

  /// Does `rpc_async` for each of a range of targets, but encodes and copies the arguments once.
  template <auto F, class Targets = std::vector<Target>, class... Args>
  std::vector<Future<detail::ResultOf<F>>> broadcast(Targets&& targets,
                                                     const Args&... arguments) const {
    std::vector<Target> listed;
    std::ranges::copy(targets, std::back_inserter(listed));
    const auto replies = detail::broadcast(
        core(), listed, detail::function_info<F>(), detail::result_decoder<F>(),
        [&](Writer& out) { detail::SignatureFor<F>::write_arguments(out, arguments...); });
    return std::vector<Future<detail::ResultOf<F>>>(replies.begin(), replies.end());
  }

  /// Constructs a `T` on a worker.
  template <class T, class... Args>
  RRef<T> remote(const Target& target, Args&&... arguments) const {
    detail::Creation creation(core(), target, detail::constructor_info<T, Args...>());
    detail::write_constructor_arguments(creation.arguments(), std::forward<Args>(arguments)...);
    return RRef<T>(std::move(creation).send());
  }

  /// A reference, owned here, to a value that is moved or copied in.
  template <class T>
  RRef<T> make_rref(T value) const {
    return RRef<T>(detail::make_local_ref(*core(), detail::make_value<T>(std::move(value))));
  }

  /// A reference, owned here, that shares an object with its other holders.
  template <class T>
  RRef<T> make_rref(std::shared_ptr<T> object) const {
    return RRef<T>(detail::make_local_ref(*core(), {std::move(object), &detail::value_type<T>()}));
  }

  /// A queue that lives here.
  template <class T>
  Queue<T> make_queue(int64_t capacity) const {
    return Queue<T>(detail::RefTarget{detail::make_queue(*core(), capacity)});
  }

  /// Lets every member find an RRef or a Queue by name, until `unpublish` or this worker's end. A
  /// name that is taken is a UsageError.
  template <detail::Publishable Handle>
  void publish(const std::string& name, const Handle& handle) const {
    detail::publish(*core(), name, {detail::wire_name<Handle>(), handle.target().handle});
  }
  /// Only a name's publisher can take it back. Those who have looked it up keep what they got.
  void unpublish(const std::string& name) const;

  /// Waits until a member has published the name, and returns its RRef or Queue. Another type is a
  /// ProtocolError. An unset timeout is the agent's, and zero is unlimited.
  template <detail::Publishable Handle>
  Handle lookup(const std::string& name, std::optional<Duration> timeout = {}) const {
    return Handle(detail::RefTarget{
        detail::lookup(*core(), name, detail::wire_name<Handle>(), timeout).handle});
  }

  /// Waits until a live member of a dynamic group has that name. The timeout is as for `lookup`.
  WorkerInfo wait_for_worker(const std::string& name, std::optional<Duration> timeout = {}) const;

  /// Returns once all members have arrived, with their values in the order of their ranks.
  template <class T>
  std::vector<T> all_gather(const T& value, const GatherOptions& options = {}) const {
    const detail::Value all =
        gather(options, detail::make_value<T>(value), detail::gather_type<T>());
    return all.as<std::vector<T>>();
  }

  /// Returns once all members have arrived.
  void barrier(const GatherOptions& options = {}) const;

  /// This worker.
  WorkerInfo get_worker_info() const;
  WorkerInfo get_worker_info(const Target& worker) const;
  /// Every member of a fixed group, or the live ones of a dynamic group, by rank.
  std::vector<WorkerInfo> get_workers() const;

  /// The timeout of calls that have none of their own. Zero is unlimited.
  Duration get_rpc_timeout() const;
  void set_rpc_timeout(Duration timeout) const;

  Stats stats() const;

  /// This is for the library's own use.
  const std::shared_ptr<detail::Runtime>& core() const;

 protected:
  /// False if it was moved from, or inherited by a forked child.
  bool is_usable() const;

 private:
  template <auto F, class... Args>
  detail::RefHandlePtr create(const Target& target, Args&&... arguments) const {
    detail::Creation creation(core(), target, detail::function_info<F>());
    detail::SignatureFor<F>::write_arguments(creation.arguments(),
                                             std::forward<Args>(arguments)...);
    return std::move(creation).send();
  }

  detail::Value gather(const GatherOptions& options, const detail::Value& mine,
                       const detail::GatherType& type) const;

  std::shared_ptr<detail::Runtime> core_;
};

/// A running worker, which stops when this is destroyed.
class [[nodiscard]] Agent : public AgentView {
 public:
  explicit Agent(std::shared_ptr<detail::Runtime> core);
  Agent(Agent&& other) noexcept;
  /// Stops the worker that this held, as the destructor does.
  Agent& operator=(Agent&& other) noexcept;
  /// Stops gracefully and logs a failure. While an exception unwinds, stops at once.
  ~Agent();

  /// Keeps serving until every worker has asked to stop and no work remains anywhere, then stops.
  /// If that times out or a worker was lost, it stops too, and throws. Zero is unlimited.
  /// A member of a dynamic group only finishes the calls to and from it, and leaves.
  void shutdown(Duration timeout = Duration::zero());

  /// Stops without waiting for any peer. Queued handlers are cancelled, and running ones have their
  /// waits failed and are joined.
  void shutdown_now();

 private:
  void stop_quietly() noexcept;

  int exceptions_at_start_;
};

}  // namespace tensorcall
