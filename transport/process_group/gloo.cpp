#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/lent_store.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

std::chrono::milliseconds gloo_timeout(Duration timeout) {
  return timeout == Duration::zero()
             ? kLongestGlooWait
             : std::min(std::chrono::ceil<std::chrono::milliseconds>(timeout), kLongestGlooWait);
}

c10::intrusive_ptr<c10d::Backend> connect_gloo(Rendezvous& rendezvous, Duration timeout) {
  const GroupConfig& config = rendezvous.config();
  if (config.addressing.port_range) {
    throw UsageError(
        "a port range is set, and Gloo cannot keep to one: the system picks its ports");
  }
  rendezvous.all_gather({});  // Gloo would wait out its time for a rank that has failed by now.
  const auto store = c10::make_intrusive<LentStore>(rendezvous.job() + "/gloo");
  store->lend(rendezvous.store());
  const auto take_back = c10::make_scope_exit([&] { store->take_back(); });
  const SigpipeBlock block;
  const auto options = c10d::ProcessGroupGloo::Options::create(gloo_timeout(config.timeout));
  options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(rendezvous.local_address())};
  c10::intrusive_ptr<c10d::Backend> group =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, config.rank, config.world_size, options);
  group->setTimeout(gloo_timeout(timeout));
  return group;
}

}  // namespace tensorcall::detail
