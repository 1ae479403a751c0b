#include <dlfcn.h>
#include <tensorcall_plugins.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/collectives/collectives.h>
#include <tensorcall/transport/process_group/gloo.h>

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
  return group_from_plugin(kNcclPlugin, {gloo_timeout(timeout), &rendezvous});
}

}  // namespace tensorcall::detail
