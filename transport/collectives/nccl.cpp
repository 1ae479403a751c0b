#include <atomic>
#include <cstdlib>
#include <exception>
#include <optional>
#include <string>

#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/log.h>
#include <tensorcall/transport/collectives/collectives.h>
#include <tensorcall/transport/process_group/detachable_store.h>
#include <tensorcall/transport/process_group/signed_store.h>
#include <tensorcall/transport/rendezvous/rendezvous.h>

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using TorchNcclGroup = c10d::ProcessGroupNCCL;
#else  // As in libtorch 2.16.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using TorchNcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace tensorcall::detail {
namespace {

/// A group that shuts down when its last holder lets go. libtorch's own would abort instead, and
/// could cut off data that another rank has yet to receive.
class NcclGroup final : public TorchNcclGroup {
 public:
  using TorchNcclGroup::TorchNcclGroup;

  ~NcclGroup() override {
    try {
      // While an error unwinds, a collective may be waiting for a rank that will never come.
      std::uncaught_exceptions() > 0 ? abort() : shutdown();
    } catch (const std::exception& error) {
      log_warning(name_of_rank(getRank()), std::string("cannot shut NCCL down: ") + error.what());
    }
  }

  void shutdown() override {
    if (!has_ended_.exchange(true)) {
      TorchNcclGroup::shutdown();
    }
  }

  void abort() override {
    if (!has_ended_.exchange(true)) {
      TorchNcclGroup::abort();
    }
  }

 private:
  std::atomic<bool> has_ended_ = false;
  /// A forked child must never end its parent's group, so there the group gets one more holder.
  const ForkRule in_children_ = run_in_children([this] { c10::raw::intrusive_ptr::incref(this); });
};

// NOLINTBEGIN(concurrency-mt-unsafe): NCCL and its group take these settings in no other way.

/// Sets an environment variable while it lives, unless the user has set it or there is no value.
class VariableDefault {
 public:
  VariableDefault(const char* name, const std::optional<std::string>& value)
      : name_(value && std::getenv(name) == nullptr ? name : nullptr) {
    if (value && name_ != nullptr) {
      ::setenv(name_, value->c_str(), /*replace=*/0);
    }
  }
  VariableDefault(const VariableDefault&) = delete;
  VariableDefault& operator=(const VariableDefault&) = delete;
  ~VariableDefault() {
    if (name_ != nullptr) {
      ::unsetenv(name_);
    }
  }

 private:
  const char* const name_;
};

// NOLINTEND(concurrency-mt-unsafe)

/// The interface that the user has chosen by its name or its address, as NCCL spells an exact name.
std::optional<std::string> chosen_interface(const Addressing& addressing) {
  const std::optional<std::string> address = addressing.chosen_address();
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (entry.address == address) {
      return "=" + entry.interface_name;
    }
  }
  return std::nullopt;
}

c10::intrusive_ptr<c10d::Backend> connect_group(Rendezvous& rendezvous,
                                                std::chrono::milliseconds timeout) {
  if (c10::cuda::device_count() == 0) {
    throw UsageError("NCCL needs a CUDA device, and this process sees none");
  }
  const GroupConfig& config = rendezvous.config();
  const at::Device device(at::kCUDA, c10::cuda::current_device());
  rendezvous.all_gather({});  // NCCL would wait for a rank that has failed by now.

  // With this, `wait` throws at the timeout. Without it, a watchdog thread ends the process.
  const VariableDefault waits_throw("TORCH_NCCL_BLOCKING_WAIT", "1");
  // Otherwise a collective may first have to connect to a rank, and waits for it with no timeout.
  const VariableDefault connects_now("NCCL_RUNTIME_CONNECT", "0");
  const VariableDefault interface("NCCL_SOCKET_IFNAME", chosen_interface(config.addressing));

  const auto options = NcclGroup::Options::create();
  options->timeout = timeout;
  // The constructor keeps hold of the store behind this one, so ours is attached only after it.
  const auto store = c10::make_intrusive<DetachableStore>(rendezvous.job() + "/nccl");
  auto group = c10::make_intrusive<NcclGroup>(store, config.rank, config.world_size, options);
  store->attach(c10::make_intrusive<SignedStore>("signed", rendezvous.store(), config.signer()));
  const auto detach = c10::make_scope_exit([&] { store->detach(); });
  group->setBoundDeviceId(device);  // From libtorch 2.16 this connects, so it needs the store.
  group->eagerConnectSingleDevice(device);
  return group;
}

}  // namespace
}  // namespace tensorcall::detail

void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                           c10::intrusive_ptr<c10d::Backend>& group) {
  group = tensorcall::detail::connect_group(*request.rendezvous, request.timeout);
}
