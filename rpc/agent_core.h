#pragma once

#include <memory>
#include <mutex>

#include <tensorcall/agent/group/gatherer.h>
#include <tensorcall/agent/group/graceful_stop.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/name_service.h>
#include <tensorcall/rref/references.h>

namespace tensorcall::detail {

struct AgentConfig {
  Rank rank = 0;
  WorkerInfo self = {};
  /// A fixed group has its members here by rank, and their status endpoints if they have any.
  std::vector<WorkerInfo> workers = {};
  std::vector<Endpoint> status_endpoints = {};
  /// A dynamic group has this instead.
  std::unique_ptr<Directory> directory = nullptr;
  MonitorConfig monitor = {};
  MemberCallbacks callbacks = {};
  /// This is kept open until the agent stops.
  Descriptor store_reservation = {};
  int num_worker_threads = 0;
  int max_threads = 0;
  Duration rpc_timeout = {};
  Limits limits = {};
  std::shared_ptr<BufferPool> buffers = nullptr;
  DevicePlan devices = {};
};

/// One worker, put together. It owns every part, gives each the others that it uses, and starts and
/// stops them in order. No part knows of this class.
///
/// Any thread may call any method.
class AgentCore final : public Runtime, private Transport::Receiver {
 public:
  AgentCore(AgentConfig config, Registry registry, std::unique_ptr<Transport> transport);

  /// Starts receiving, and joins the group if that is dynamic.
  void start();
  /// Serves until the group can do without this worker, then stops. It stops even if it throws.
  void shutdown(Duration timeout);
  /// Stops without waiting for any peer. Calling it again is harmless.
  void stop_now();
  void freeze() override;

  Client& client() override { return client_; }
  References& references() override { return references_; }
  Contexts& contexts() override { return contexts_; }
  Coordinator& coordinator() override { return coordinator_; }
  bool cancel_call(uint64_t id) override { return client_.cancel(id); }
  Membership& members() { return members_; }
  Gatherer& gatherer() { return gatherer_; }
  Messenger& messenger() { return messenger_; }
  const Routes& routes() const { return routes_; }
  Stats stats();

 private:
  void on_message(Rank from, Message message) override;
  void on_peer_lost(Rank peer, const std::string& cause) override;
  std::optional<uint64_t> idle_epoch();
  void check_may_stop();

  const std::unique_ptr<Transport> transport_;
  const Registry registry_;
  const DevicePlan devices_;
  Descriptor store_reservation_;
  Routes routes_;

  // Each part uses only those above it.
  Membership members_;
  Monitor monitor_;
  MemberEvents events_;
  Messenger messenger_;
  PeerClocks clocks_;
  Notices notices_;
  Client client_;
  Server server_;
  const std::unique_ptr<DynamicGroup> group_;
  GracefulStop graceful_stop_;
  Gatherer gatherer_;
  DeadlockDetector deadlocks_;
  References references_;
  Contexts contexts_;
  NameService names_;
  Coordinator coordinator_;

  /// The services hear of a loss or of the stop in this order.
  std::vector<Service*> services_;
  std::mutex shutdown_mutex_;
  std::mutex stop_mutex_;
};

/// Returns the worker behind an Agent or an AgentView.
template <class AnyAgent>
AgentCore& core_of(const AnyAgent& agent) {
  return static_cast<AgentCore&>(*agent.core());
}

}  // namespace tensorcall::detail
