// Starting and stopping this process's worker, and what can be asked of it meanwhile.

#include <cmath>
#include <pybind11/stl.h>
#include <thread>

#include <tensorcall/rpc/rpc.h>

#include "module.h"
#include "values.h"

namespace tensorcall::python {
namespace {

/// A stop waits this long for handlers that run. Nothing can end one that sleeps or computes.
constexpr std::chrono::seconds kPatienceWithHandlers{2};

using Member = std::pair<std::string, int>;

/// Does the work on a thread of its own, since starting and stopping have waits that a signal
/// cannot end. Returns false if the work is still going on at the deadline.
bool run_aside(std::function<void()> work, detail::Deadline deadline = detail::kNoDeadline) {
  return without_gil([&] {
    const auto ended = std::make_shared<detail::FutureState>();
    std::thread([ended, work = std::move(work)] {
      try {
        work();
        ended->set_value({});
      } catch (...) {
        ended->set_error(std::current_exception());
      }
    }).detach();
    if (!ended->wait_until(deadline)) {
      return false;
    }
    ended->value();
    return true;
  });
}

/// Calls a user's function for a member's coming or going. Nobody is there to catch its exception.
template <class... Args>
void report(const Held& callback, const Args&... arguments) {
  keep_thread_state();
  const WithGil gil;
  try {
    call(callback.get(), {py::cast(arguments)...});
  } catch (py::error_already_set& raised) {
    raised.discard_as_unraisable(object_of(callback));
  }
}

/// `given` has every key. The package has checked the types of their values.
Options options_from(const py::dict& given) {
  Options options;
  const auto read = [&]<class T>(const char* key, T& field) { field = given[key].cast<T>(); };
  read("rank", options.rank);
  read("world_size", options.world_size);
  read("dynamic", options.dynamic);
  read("init_method", options.init_method);
  read("same_host_shortcuts", options.same_host_shortcuts);
  read("network_interface", options.network_interface);
  read("token", options.token);
  read("trace", options.trace);
  read("num_worker_threads", options.num_worker_threads);
  options.max_threads = std::max(options.max_threads, options.num_worker_threads);
  options.rpc_timeout = duration_of(given["rpc_timeout"].cast<double>());
  options.startup_timeout = duration_of(given["startup_timeout"].cast<double>());
  if (const py::object seconds = given["heartbeat_timeout"]; !seconds.is_none()) {
    options.heartbeat_timeout = duration_of(seconds.cast<double>());
  }
  for (const py::handle device : given["devices"]) {
    options.devices.push_back(detail::parse_device(device.cast<std::string>()));
  }
  for (const py::handle pair : given["device_maps"]) {
    const auto [peer, from, to] = pair.cast<std::array<std::string, 3>>();
    options.set_device_map(peer, {DevicePair(from, to)});
  }
  if (py::object callback = given["on_join"]; !callback.is_none()) {
    options.on_join = [held = hold(std::move(callback))](const WorkerInfo& worker) {
      report(held, worker.name, worker.rank);
    };
  }
  if (py::object callback = given["on_loss"]; !callback.is_none()) {
    options.on_loss = [held = hold(std::move(callback))](const PeerLoss& loss) {
      report(held, loss.worker.name, loss.worker.rank, loss.cause, loss.graceful);
    };
  }
  return options;
}

/// A worker that this process has started. Its methods need the GIL.
class Worker {
 public:
  Worker(const std::string& name, const py::dict& given) {
    set_modes_follow(given["follow_modes"].cast<bool>());
    run_aside([running = running_, name, options = options_from(given),
               handlers = python_handlers(given["exports"])] {
      running->agent.emplace(init_rpc(name, handlers, options));
    });
  }

  void shutdown(double seconds) const {
    const Duration timeout = duration_of(seconds);
    const auto deadline = timeout == Duration::zero()
                              ? detail::kNoDeadline
                              : detail::deadline_after(timeout + kPatienceWithHandlers);
    if (!run_aside([running = running_, timeout] { running->agent->shutdown(timeout); },
                   deadline)) {
      throw TimeoutError("the shutdown timed out, and a handler is still running");
    }
  }

  void stop() const {
    run_aside([running = running_] { running->agent->shutdown_now(); },
              detail::deadline_after(kPatienceWithHandlers));
  }

 private:
  /// A start that Ctrl-C has left behind may still succeed. This then stops the worker at once.
  struct Running {
    Running() = default;
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running() {
      if (agent && !fork_guard.inherited()) {
        agent->shutdown_now();
      }
    }

    std::optional<Agent> agent;
    detail::ForkGuard fork_guard;
  };

  std::shared_ptr<Running> running_ = std::make_shared<Running>();
};

Member worker_info(const std::optional<std::variant<std::string, int64_t>>& worker) {
  const AgentView agent = running_agent();
  const auto find = [&](const auto& target) { return agent.get_worker_info(target); };
  const WorkerInfo found =
      without_gil([&] { return worker ? std::visit(find, *worker) : agent.get_worker_info(); });
  return {found.name, found.rank};
}

std::vector<Member> all_workers() {
  const AgentView agent = running_agent();
  std::vector<Member> members;
  for (const WorkerInfo& worker : without_gil([&] { return agent.get_workers(); })) {
    members.emplace_back(worker.name, worker.rank);
  }
  return members;
}

py::list gather(py::handle value, const std::vector<std::string>& names, double seconds) {
  const AgentView agent = running_agent();
  const GatherOptions options{{names.begin(), names.end()}, {}, duration_of(seconds)};
  const Pickle mine = dumps(value);
  py::list values;
  for (Pickle& pickle : without_gil([&] { return agent.all_gather(mine, options); })) {
    values.append(loads(std::move(pickle)));
  }
  return values;
}

void meet(const std::vector<std::string>& names, const std::string& tag,
          std::optional<double> seconds) {
  const AgentView agent = running_agent();
  const GatherOptions options{{names.begin(), names.end()}, tag, timeout_of(seconds, agent)};
  without_gil([&] { agent.barrier(options); });
}

py::dict counters() {
  const AgentView agent = running_agent();
  const Stats stats = without_gil([&] { return agent.stats(); });
  py::dict all;
  all["pending_calls"] = stats.pending_calls;
  all["owned_rrefs"] = stats.owned_rrefs;
  all["held_rrefs"] = stats.held_rrefs;
  all["autograd_contexts"] = stats.autograd_contexts;
  all["num_worker_threads"] = stats.num_worker_threads;
  all["busy_threads"] = stats.busy_threads;
  all["queued_tasks"] = stats.queued_tasks;
  all["open_streams"] = stats.open_streams;
  all["queues"] = stats.queues.size();
  all["names"] = stats.names.size();
  return all;
}

}  // namespace

std::shared_ptr<detail::Runtime> agent_if_any() {
  try {
    return detail::scope_agent();
  } catch (const UsageError&) {
    return nullptr;
  }
}

AgentView running_agent() {
  auto agent = agent_if_any();
  if (!agent) {
    throw UsageError(
        "RPC has not been initialized in this process, or has been shut down: call init_rpc first");
  }
  return AgentView(std::move(agent));
}

Duration duration_of(double seconds) {
  constexpr double kForEver = 1e9;
  if (!(seconds >= 0)) {
    throw py::value_error("a time must be a number of seconds from 0 up, not " +
                          std::string(py::str(py::float_(seconds))));
  }
  return seconds == 0 || seconds >= kForEver ? Duration::zero()
                                             : Duration(std::max(1LL, std::llround(seconds * 1e6)));
}

Duration timeout_of(std::optional<double> seconds, const AgentView& agent) {
  return seconds.value_or(kUnsetTimeout) == kUnsetTimeout ? agent.get_rpc_timeout()
                                                          : duration_of(*seconds);
}

void bind_worker(py::module_& module) {
  py::class_<Worker>(module, "Worker")
      .def(py::init<std::string, py::dict>())
      .def("shutdown", &Worker::shutdown)
      .def("stop", &Worker::stop);
  module.def("is_serving",
             [] { return is_library_thread() || detail::current_scope().cancellation != nullptr; });
  module.def("launcher_world_size", &world_size_from_environment);
  module.def("worker_info", &worker_info);
  module.def("workers", &all_workers);
  module.def("all_gather", &gather);
  module.def("barrier", &meet);
  module.def("life_of", [](const std::variant<std::string, int64_t>& worker) {
    const AgentView agent = running_agent();
    const auto find = [&](const auto& target) { return detail::life_of(*agent.core(), target); };
    return without_gil([&] { return std::visit(find, worker); });
  });
  module.def("stats", &counters);
  module.def("get_rpc_timeout", [] {
    return std::chrono::duration<double>(running_agent().get_rpc_timeout()).count();
  });
  module.def("set_rpc_timeout",
             [](double seconds) { running_agent().set_rpc_timeout(duration_of(seconds)); });
}

}  // namespace tensorcall::python
