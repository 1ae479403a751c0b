#include <map>
#include <mutex>

#include <c10/util/Exception.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/rpc/start.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/train/functions.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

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

std::unique_ptr<Transport> connect_group(const Settings& settings, AgentConfig& config) try {
  if (settings.backend == Backend::ProcessGroup) {
    throw UsageError("the process_group backend is not supported: use tensorpipe");
  }
  Rendezvous rendezvous(settings.group);
  for (const Member& member : rendezvous.members()) {
    config.workers.push_back({member.name, member.rank});
  }
  return make_tensorpipe_transport(
      rendezvous,
      {settings.same_host_shortcuts, settings.pipe_everything, config.limits, config.buffers});
} catch (const Error&) {
  throw;
} catch (const std::exception&) {
  throw Error("start-up at " + settings.group.store.to_string() +
              " failed: " + Failure::thrown(std::current_exception()).message);
}

}  // namespace

Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap) {
  const Settings settings = resolve_settings(name, options);
  Seat seat(settings.group);
  AgentConfig config{.workers = {},
                     .rank = settings.group.rank,
                     .num_worker_threads = options.num_worker_threads,
                     .max_threads = options.max_threads,
                     .rpc_timeout = options.rpc_timeout,
                     .limits = options.limits,
                     .buffers = std::make_shared<BufferPool>(options.buffer_pool_bytes)};
  auto transport = wrap(connect_group(settings, config));
  const auto core = std::make_shared<AgentCore>(
      std::move(config), with_training_functions(registry), std::move(transport));
  core->install<References>();
  core->install<Contexts>();
  core->start();
  seat.fill(core);
  return Agent(core);
}

}  // namespace detail

Agent init_rpc(const std::string& name, const Registry& registry, const Options& options) {
  return detail::start_agent(name, registry, options, std::identity());
}

AgentView current_agent() {
  return AgentView(detail::scope_agent());
}

}  // namespace tensorcall
