#include <dlfcn.h>
#include <tensorcall_plugins.h>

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

}  // namespace tensorcall::detail
