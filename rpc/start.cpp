#include <map>
#include <mutex>

#include <tensorcall/agent/agent.h>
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
                     std::unique_ptr<Transport> transport) {
  AgentConfig config{.workers = {},
                     .rank = rank,
                     .num_worker_threads = options.num_worker_threads,
                     .max_threads = options.max_threads,
                     .rpc_timeout = options.rpc_timeout,
                     .limits = options.limits,
                     .buffers = std::move(buffers)};
  for (const Member& member : members) {
    config.workers.push_back({member.name, member.rank});
  }
  const auto core = std::make_shared<AgentCore>(
      std::move(config), with_training_functions(registry), std::move(transport));
  core->install<References>();
  core->install<Contexts>();
  core->start();
  return Agent(core);
}

Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap) {
  check_worker_name(name);
  GroupConfig group = resolve_group(options);
  group.name = name;
  const TransportConfig config = resolve_transport(options);
  Seat seat(group);
  std::vector<Member> members;
  std::unique_ptr<Transport> transport;
  explain_start_up("at " + group.store.to_string(), [&] {
    Rendezvous rendezvous(group);
    members = rendezvous.members();
    transport = connect(rendezvous, config);
  });
  Agent agent = assemble_agent(members, group.rank, registry, options, config.buffers,
                               wrap(std::move(transport)));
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
