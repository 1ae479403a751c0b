#include <dlfcn.h>
#include <tensorcall_plugins.h>
#include <thread>

#include <c10/util/ScopeExit.h>

#include <tensorcall/transport/collectives/plugin.h>
#include <tensorcall/transport/process_group/collectives.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/lent_store.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {
namespace {

// The build gives each a file name, or none.
constexpr std::string_view kMpiPlugin = TENSORCALL_MPI_PLUGIN;
constexpr std::string_view kNcclPlugin = TENSORCALL_NCCL_PLUGIN;

/// No one sends with this tag.
constexpr int kProbeTag = INT_MAX;
/// A dying process closes its connections one by one. So a rank waits this long before it looks at
/// them, and again before it closes its own, which others would take for a further death.
constexpr auto kSettlingTime = std::chrono::milliseconds(200);

c10::intrusive_ptr<c10d::Backend> group_from_plugin(std::string_view file,
                                                    const PluginRequest& request) {
  // It is found through this library's run path. Open MPI's own plug-ins need its symbols global.
  void* const library = ::dlopen(std::string(file).c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* const function = library == nullptr ? nullptr : ::dlsym(library, "tensorcall_make_group");
  if (function == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): each thread has its own text.
    throw UsageError("cannot load " + std::string(file) + ": " + ::dlerror());
  }
  c10::intrusive_ptr<c10d::Backend> group;
  reinterpret_cast<decltype(&tensorcall_make_group)>(function)(request, group);
  return group;
}

/// Gloo has no call for either half of this. But it refuses a receive on a closed connection, and a
/// wait that times out closes all the others.
std::vector<int> close_gloo(c10d::Backend& group) {
  std::this_thread::sleep_for(kSettlingTime);
  std::vector<int> closed;
  std::vector<c10::intrusive_ptr<c10d::Work>> probes;
  for (int peer = 0; peer < group.getSize(); ++peer) {
    try {
      if (std::vector room{at::empty({1})}; peer != group.getRank()) {
        probes.push_back(group.recv(room, peer, kProbeTag));
      }
    } catch (const std::exception&) {
      closed.push_back(peer);
    }
  }
  for (const auto& probe : probes) {
    try {
      probe->wait(kSettlingTime);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the aim.
    }
  }
  return closed;
}

}  // namespace

bool built_with_mpi() {
  return !kMpiPlugin.empty();
}

bool built_with_nccl() {
  return !kNcclPlugin.empty();
}

c10::intrusive_ptr<c10d::Backend> connect_mpi(Duration timeout) {
  return group_from_plugin(kMpiPlugin, {.timeout = gloo_timeout(timeout)});
}

c10::intrusive_ptr<c10d::Backend> connect_nccl(Rendezvous& rendezvous, Duration timeout) {
  // The constructor keeps hold of the store behind this one, so ours is lent only after it.
  const auto store = c10::make_intrusive<LentStore>(rendezvous.job() + "/nccl");
  auto group = group_from_plugin(
      kNcclPlugin,
      {gloo_timeout(timeout), store, rendezvous.config().rank, rendezvous.config().world_size});
  store->lend(rendezvous.store());
  const auto take_back = c10::make_scope_exit([&] { store->take_back(); });
  group->eagerConnectSingleDevice(group->getBoundDeviceId().value_or(at::kCUDA));
  return group;
}

GroupFailure abandon_group(c10d::Backend& group, const std::string& cause) {
  GroupFailure failure{.timed_out = cause.find("imed out") != std::string::npos};
  if (group.getBackendName() == "gloo") {
    failure.lost = close_gloo(group);
  } else {
    group.abort();
  }
  return failure;
}

}  // namespace tensorcall::detail
