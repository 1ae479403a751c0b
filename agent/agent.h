#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include <tensorcall/agent/calls/device_plan.h>
#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/calls/service.h>
#include <tensorcall/agent/group/member_events.h>
#include <tensorcall/agent/runtime/spinner.h>
#include <tensorcall/agent/runtime/thread_pool.h>
#include <tensorcall/agent/runtime/timers.h>
#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/agent/telemetry/trace_format.h>
#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/bulk/staging.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

struct AgentConfig {
  Rank rank = 0;
  WorkerInfo self = {};
  /// All of a fixed group, by rank. Empty for a dynamic one.
  std::vector<WorkerInfo> workers = {};
  /// Likewise, unless they have none.
  std::vector<Endpoint> status_endpoints = {};
  MonitorConfig monitor = {};
  MemberCallbacks callbacks = {};
  /// Kept open until the agent stops.
  Descriptor store_reservation = {};
  int num_worker_threads = 0;
  int max_threads = 0;
  Duration rpc_timeout = {};
  Limits limits = {};
  std::shared_ptr<BufferPool> buffers = nullptr;
  DevicePlan devices = {};
};

/// One worker: its threads, its transport, and the services that talk through them.
///
/// Futures and references share it, so it can outlive its stop. Services are installed before
/// `start`; after that any thread may call any method.
class AgentCore final : public std::enable_shared_from_this<AgentCore>,
                        private Transport::Receiver {
 public:
  AgentCore(AgentConfig config, Registry registry, std::unique_ptr<Transport> transport);
  ~AgentCore() override;

  template <class S, class... Args>
  void install(Args&&... arguments) {
    services_[static_cast<size_t>(S::kService)] =
        std::make_unique<S>(*this, std::forward<Args>(arguments)...);
  }
  template <class S>
  S& service() const {
    return static_cast<S&>(*services_[static_cast<size_t>(S::kService)]);
  }
  /// For an id that came over the wire: throws a ProtocolError if there is no such service.
  Service& service(ServiceId id) const;

  /// Starts receiving, and joins the group if that is dynamic.
  void start();
  /// Serves until the group can do without this worker, then stops. It stops even if it throws.
  void shutdown(Duration timeout);
  /// Stops without waiting for any peer. Harmless when repeated.
  void stop_now();
  /// For a process that exits: receives nothing more and starts no more work. It fails no wait,
  /// which would set a user's code going.
  void freeze();
  bool stopped() const { return stopped_; }
  /// Throws a UsageError if the agent has stopped, or is a forked child's copy.
  void check_running() const;
  const ForkGuard& fork_guard() const { return fork_guard_; }

  const Membership& members() const { return members_; }
  Membership& members() { return members_; }
  MemberEvents& events() { return events_; }
  Monitor& monitor() { return monitor_; }
  Rank rank() const { return members_.own_rank(); }
  /// While receiving, and with no lock held: checks a rank that came in a message. In a dynamic
  /// group one that is unknown could not reach this worker when it joined, and so counts as lost.
  void check_member(int64_t rank);
  /// While receiving: the peer has announced that it is leaving.
  void note_leaving(Rank peer);

  Transport& transport() { return *transport_; }
  const Staging& staging() const { return staging_; }
  const DevicePlan& devices() const { return devices_; }
  const Registry& registry() const { return registry_; }
  const Limits& limits() const { return limits_; }
  ThreadPool& pool() { return pool_; }
  Timers& timers() { return timers_; }
  Duration rpc_timeout() const { return rpc_timeout_; }
  void set_rpc_timeout(Duration timeout);
  Stats stats() const;

  /// Starts a message of a user's values.
  Writer make_writer() const;
  /// Finishes such a message, whose size has been checked: adds the services' attachments, and
  /// copies the tensors that could still change. If it returns, the message must be sent.
  Message finish(Writer out, Rank to, const CallScope& scope);
  /// Part of `finish`, on the thread that wrote the message: orders the sending of its devices'
  /// tensors after their making, and starts them on their way through the host if need be.
  void route_device_tensors(Rank to, Message& message);
  void send(Rank to, Message message);

  /// Runs a user's code here, unless this thread is one that receives or times: then on the pool.
  void run_user_code(Task task);
  /// Runs a task on the pool, where it and the destructors of what it holds may block and make
  /// calls.
  void run_on_pool(Task task);
  /// Helps to receive for a moment, and returns whether `ready` came true.
  bool spin_until(c10::function_ref<bool()> ready, Deadline deadline) {
    return caller_spinner_.spin_until(ready, deadline);
  }

  /// If the agent is idle, a number that changes whenever it starts any work.
  std::optional<uint64_t> idle_epoch() const;

 private:
  void on_message(Rank from, Message message) override;
  void on_peer_lost(Rank peer, const std::string& cause) override;
  void on_device_failed(Rank to, Message& message, const std::string& cause);
  void trace_transfer(TraceKind kind, Rank peer, const Message& message);
  void open_attachments(Inbound& message) const;
  void check_may_stop() const;
  template <class F>
  void for_each_service(F visit) const;

  const ForkGuard fork_guard_;
  /// Is held for as long as the agent has threads.
  ForkRule marks_forks_ = run_in_children([] { ++fork_generation; });
  Membership members_;
  MemberEvents events_;
  Descriptor store_reservation_;
  const Registry registry_;
  const Limits limits_;
  const DevicePlan devices_;
  const std::shared_ptr<BufferPool> buffers_;
  const Writer::Allocator allocate_ = [this](size_t size) { return buffers_->allocate(size); };
  std::atomic<Duration> rpc_timeout_;
  std::atomic<bool> stopped_ = false;
  std::mutex graceful_stop_;
  std::mutex teardown_;

  const std::unique_ptr<Transport> transport_;
  Staging staging_;
  Spinner caller_spinner_;
  Spinner pool_spinner_;
  std::array<std::unique_ptr<Service>, kServiceCount> services_;
  ThreadPool pool_;
  Timers timers_;
  Monitor monitor_;
};

/// Marks a stretch in which this thread must not run a user's code, which could block.
class NoUserCode {
 public:
  explicit NoUserCode(AgentCore& agent);
  NoUserCode(const NoUserCode&) = delete;
  NoUserCode& operator=(const NoUserCode&) = delete;
  ~NoUserCode();

  /// The agent for which this thread is in such a stretch, or null.
  static AgentCore* agent();

 private:
  AgentCore* outer_;
};

}  // namespace tensorcall::detail
