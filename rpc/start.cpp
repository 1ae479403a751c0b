#include <map>
#include <mutex>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/dynamic_group.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/rpc/assembly.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/rpc/start.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/train/functions.h>

namespace tensorcall {
namespace detail {
namespace {

/// Keeps a process from starting one rank of one group twice, which would otherwise wait for peers
/// that are busy with the first.
class Seat {
 public:
  explicit Seat(const GroupConfig& group) : key_(group.store.to_string(), group.rank) {
    const std::scoped_lock lock(table().mutex);
    std::erase_if(table().seats, [](const auto& entry) {
      const auto agent = entry.second.agent.lock();
      return !entry.second.starting && (!agent || agent->stopped());
    });
    if (!table().seats.emplace(key_, Occupant{}).second) {
      throw UsageError("this process already runs rank " + std::to_string(group.rank) + " of " +
                       key_.first + "; stop that agent before starting it again");
    }
  }
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;

  ~Seat() {
    const std::scoped_lock lock(table().mutex);
    table().seats[key_] = {false, agent_};
  }

  void fill(const std::shared_ptr<AgentCore>& agent) { agent_ = agent; }

 private:
  using Key = std::pair<std::string, Rank>;
  struct Occupant {
    bool starting = true;
    std::weak_ptr<AgentCore> agent;
  };
  struct Table {
    std::mutex mutex;
    std::map<Key, Occupant> seats;
  };

  static Table& table() {
    static Table instance;
    return instance;
  }

  Key key_;
  std::weak_ptr<AgentCore> agent_;
};

/// `config` comes with the members filled in.
std::shared_ptr<AgentCore> make_core(AgentConfig config, const Registry& registry,
                                     const Options& options, std::shared_ptr<BufferPool> buffers,
                                     Connection connection) {
  config.status_endpoints = std::move(connection.status_endpoints);
  config.monitor.backend = connection.backend;
  config.monitor.status_socket = std::move(connection.status_socket);
  config.callbacks = {options.on_join, options.on_loss};
  config.num_worker_threads = options.num_worker_threads;
  config.max_threads = options.max_threads;
  config.rpc_timeout = options.rpc_timeout;
  config.limits = options.limits;
  config.buffers = std::move(buffers);
  auto core = std::make_shared<AgentCore>(std::move(config), with_training_functions(registry),
                                          std::move(connection.transport));
  core->install<References>();
  core->install<Contexts>();
  return core;
}

Agent join_dynamic_group(const std::string& name, const Registry& registry, const Options& options,
                         const TransportWrapper& wrap) {
  const TransportConfig config = resolve_transport(options);
  GroupConfig group = resolve_dynamic_group(options, config.backend);
  group.name = name;
  MonitorConfig monitor = prepare_monitoring(options);
  monitor.group = group;
  std::shared_ptr<AgentCore> core;
  explain_start_up("at " + group.store.to_string(), [&] {
    auto directory = std::make_unique<Directory>(group);
    monitor.job = directory->job();
    Connection connection = connect(*directory, config);
    connection.transport = wrap(std::move(connection.transport));
    core = make_core({.rank = directory->self().id,
                      .self = {name, directory->self().rank},
                      .monitor = std::move(monitor)},
                     registry, options, config.buffers, std::move(connection));
    core->install<DynamicGroup>(std::move(directory));
    core->start();
  });
  return Agent(core);
}

}  // namespace

void explain_start_up(const std::string& where, c10::function_ref<void()> step) {
  try {
    step();
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    throw Error("start-up " + where +
                " failed: " + Failure::thrown(std::current_exception()).message);
  }
}

Agent assemble_agent(const std::vector<Member>& members, Rank rank, const Registry& registry,
                     const Options& options, std::shared_ptr<BufferPool> buffers,
                     Connection connection, MonitorConfig monitor, Descriptor mark) {
  AgentConfig config{.rank = rank,
                     .self = {members[rank].name, rank},
                     .monitor = std::move(monitor),
                     .mark = std::move(mark)};
  for (const Member& member : members) {
    config.workers.push_back({member.name, member.rank});
  }
  const auto core =
      make_core(std::move(config), registry, options, std::move(buffers), std::move(connection));
  core->start();
  return Agent(core);
}

Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap) {
  check_worker_name(name);
  if (options.dynamic) {
    return join_dynamic_group(name, registry, options, wrap);
  }
  GroupConfig group = resolve_group(options);
  group.name = name;
  group.is_of_agents = true;
  const TransportConfig config = resolve_transport(options);
  MonitorConfig monitor = prepare_monitoring(options);
  monitor.group = group;
  Seat seat(group);
  std::vector<Member> members;
  Descriptor mark;
  Connection connection;
  explain_start_up("at " + group.store.to_string(), [&] {
    Rendezvous rendezvous(group);
    members = rendezvous.members();
    mark = rendezvous.take_mark();
    monitor.job = rendezvous.job();
    connection = connect(rendezvous, config);
  });
  connection.transport = wrap(std::move(connection.transport));
  Agent agent = assemble_agent(members, group.rank, registry, options, config.buffers,
                               std::move(connection), std::move(monitor), std::move(mark));
  seat.fill(agent.core());
  return agent;
}

}  // namespace detail

Agent init_rpc(const std::string& name, const Registry& registry, const Options& options) {
  return detail::start_agent(name, registry, options, std::identity());
}

AgentView current_agent() {
  return AgentView(detail::scope_agent());
}

}  // namespace tensorcall
