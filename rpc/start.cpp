#include <map>
#include <mutex>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/coordination/functions.h>
#include <tensorcall/rpc/agent_core.h>
#include <tensorcall/rpc/device_maps.h>
#include <tensorcall/rpc/listing.h>
#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/seed.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/rpc/start.h>
#include <tensorcall/train/functions.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

namespace tensorcall {
namespace detail {
namespace {

/// Keeps a process from starting one rank of one group twice, which would otherwise wait for peers
/// that are busy with the first.
class RankReservation {
 public:
  explicit RankReservation(const GroupConfig& group) : key_(group.store.to_string(), group.rank) {
    const std::scoped_lock lock(table().mutex);
    std::erase_if(table().ranks, [](const auto& entry) {
      const auto agent = entry.second.agent.lock();
      return !entry.second.starting && (!agent || agent->stopped());
    });
    if (!table().ranks.emplace(key_, Holder{}).second) {
      throw UsageError("this process already runs rank " + std::to_string(group.rank) + " of " +
                       key_.first + "; stop that agent before starting it again");
    }
  }
  RankReservation(const RankReservation&) = delete;
  RankReservation& operator=(const RankReservation&) = delete;

  ~RankReservation() {
    const std::scoped_lock lock(table().mutex);
    table().ranks[key_] = {false, agent_};
  }

  void fill(const std::shared_ptr<Runtime>& agent) { agent_ = agent; }

 private:
  using Key = std::pair<std::string, Rank>;
  struct Holder {
    bool starting = true;
    std::weak_ptr<Runtime> agent;
  };
  struct Table {
    std::mutex mutex;
    std::map<Key, Holder> ranks;
  };

  static Table& table() { return process_local<Table>(); }

  Key key_;
  std::weak_ptr<Runtime> agent_;
};

/// What the options alone decide. It comes before the meeting, since starting a device takes long.
AgentConfig prepare_agent(const Options& options, std::shared_ptr<BufferPool> buffers) {
  return {.monitor = prepare_monitoring(options),
          .callbacks = {options.on_join, options.on_loss},
          .num_worker_threads = options.num_worker_threads,
          .max_threads = options.max_threads,
          .rpc_timeout = options.rpc_timeout,
          .limits = options.limits,
          .buffers = std::move(buffers),
          .devices = {options.devices, options.device_maps}};
}

/// `config` comes with the members filled in.
std::shared_ptr<AgentCore> make_core(AgentConfig config, const Registry& registry,
                                     ConnectedBackend connection) {
  config.status_endpoints = std::move(connection.status_endpoints);
  config.monitor.backend = connection.backend;
  config.monitor.status_socket = std::move(connection.status_socket);
  config.monitor.status_port_holder = std::move(connection.status_port_holder);
  Registry functions = with_training_functions(registry);
  add_device_map_check(functions);
  add_seeding(functions);
  add_coordination_functions(functions);
  add_listing(functions, registry);
  return std::make_shared<AgentCore>(std::move(config), std::move(functions),
                                     std::move(connection.transport));
}

/// `core` has started.
Agent checked_agent(const std::shared_ptr<AgentCore>& core, Duration startup_timeout) {
  Agent agent(core);
  check_device_maps(core, startup_timeout);
  return agent;
}

/// Joins the layers of a fixed group's member over a connected transport, and starts serving.
Agent assemble_agent(const std::vector<Member>& members, Rank rank, const Registry& registry,
                     AgentConfig config, ConnectedBackend connection, Duration startup_timeout) {
  config.rank = rank;
  config.self = {members[rank].name, rank};
  for (const Member& member : members) {
    config.workers.push_back({member.name, member.rank});
  }
  const auto core = make_core(std::move(config), registry, std::move(connection));
  core->start();
  return checked_agent(core, startup_timeout);
}

Agent join_dynamic_group(const std::string& name, const Registry& registry, const Options& options,
                         const TransportWrapper& wrap) {
  const TransportConfig transport = resolve_transport(options);
  GroupConfig group = resolve_dynamic_group(options, transport.backend);
  group.name = name;
  AgentConfig config = prepare_agent(options, transport.buffers);
  config.monitor.group = group;
  std::shared_ptr<AgentCore> core;
  explain_start_up("at " + group.store.to_string(), [&] {
    auto directory = std::make_unique<Directory>(group);
    config.rank = directory->self().id;
    config.self = {name, directory->self().rank};
    config.monitor.job = directory->job();
    ConnectedBackend connection = connect(*directory, transport);
    connection.transport = wrap(std::move(connection.transport));
    config.directory = std::move(directory);
    core = make_core(std::move(config), registry, std::move(connection));
    core->start();
  });
  return checked_agent(core, options.startup_timeout);
}

}  // namespace

Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap) {
  check_worker_name(name);
  if (options.dynamic) {
    return join_dynamic_group(name, registry, options, wrap);
  }
  GroupConfig group = resolve_group(options);
  group.name = name;
  group.reserves_store = true;
  const TransportConfig transport = resolve_transport(options);
  AgentConfig config = prepare_agent(options, transport.buffers);
  config.monitor.group = group;
  RankReservation reservation(group);
  std::vector<Member> members;
  ConnectedBackend connection;
  explain_start_up("at " + group.store.to_string(), [&] {
    Rendezvous rendezvous(group);
    members = rendezvous.members();
    config.store_reservation = rendezvous.take_reservation();
    config.monitor.job = rendezvous.job();
    connection = connect(rendezvous, transport);
  });
  connection.transport = wrap(std::move(connection.transport));
  Agent agent = assemble_agent(members, group.rank, registry, std::move(config),
                               std::move(connection), options.startup_timeout);
  reservation.fill(agent.core());
  return agent;
}

Agent start_agent_over(std::unique_ptr<Transport> transport, const std::vector<WorkerInfo>& workers,
                       Rank rank, const Registry& registry, const Options& options) {
  std::vector<Member> members(workers.size());
  for (const WorkerInfo& worker : workers) {
    members.at(worker.rank) = {worker.name, worker.rank};
  }
  return assemble_agent(members, rank, registry,
                        prepare_agent(options, resolve_transport(options).buffers),
                        {std::move(transport)}, options.startup_timeout);
}

}  // namespace detail

Agent init_rpc(const std::string& name, const Registry& registry, const Options& options) {
  return detail::start_agent(name, registry, options, std::identity());
}

Agent init_rpc(const std::string& name, const Registry& registry,
               c10::intrusive_ptr<c10d::Backend> group, const Options& options) {
  if (!group) {
    throw UsageError("init_rpc was given a null process group");
  }
  if (options.backend == Backend::TensorPipe) {
    throw UsageError("init_rpc was given a process group, and options.backend is TensorPipe");
  }
  detail::require_fixed_size(options);
  detail::check_worker_name(name);
  const detail::TransportConfig transport = detail::resolve_transport(options);
  detail::AgentConfig config = detail::prepare_agent(options, transport.buffers);
  const detail::Rank rank = group->getRank();
  // Whoever made the group has chosen its members, so with no token it admits them all.
  const detail::Signer signer(detail::resolve_token(options.token));
  std::vector<detail::Member> members;
  detail::explain_start_up("over the given process group", [&] {
    members = detail::meet_over(*group, name, options.startup_timeout);
  });
  config.monitor.job = members.front().nonce;
  detail::check_no_conflict(members);
  return detail::assemble_agent(members, rank, registry, std::move(config),
                                {detail::make_process_group_transport(
                                     std::move(group), transport, members.front().nonce, signer),
                                 Backend::ProcessGroup},
                                options.startup_timeout);
}

AgentView current_agent() {
  return AgentView(detail::scope_agent());
}

}  // namespace tensorcall
