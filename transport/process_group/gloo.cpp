#include <algorithm>
#include <mutex>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/transport/process_group/detachable_store.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/signed_store.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// A group keeps its options for life, so they hold its rules for forked children.
struct GlooOptions : c10d::ProcessGroupGloo::Options {
  using Options::Options;
  std::vector<ForkRule> rules;
};

/// Gives the options a device, and returns its listener. Gloo does not say which that is, so this
/// repeats until the device's is the only one to have appeared.
TcpSocket add_device(GlooOptions& options, const std::string& address) {
  struct Turn {
    std::mutex mutex;
  };
  const std::scoped_lock lock(process_local<Turn>().mutex);
  while (true) {
    const std::vector<TcpSocket> earlier = tcp_sockets();
    options.devices = {c10d::ProcessGroupGloo::createDeviceForHostname(address)};
    std::vector<TcpSocket> listeners = tcp_sockets_since(earlier);
    std::erase_if(listeners, [](const TcpSocket& socket) { return !socket.is_listening; });
    if (listeners.size() <= 1) {
      return listeners.empty() ? TcpSocket{} : listeners.front();
    }
  }
}

}  // namespace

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
  const SigpipeBlock block;
  const auto options = c10::make_intrusive<GlooOptions>(gloo_timeout(config.timeout));
  const Endpoint own = add_device(*options, rendezvous.local_address()).local;
  if (own.port != 0) {
    options->rules.push_back(withhold_sockets_at(own));
  }
  std::vector<Endpoint> listeners;
  std::vector<ForkRule> while_connecting;
  // This also reports a rank that has failed by now, for which Gloo would wait out its time.
  for (Bytes& packed : rendezvous.all_gather(pack(own))) {
    if (const auto listener = unpack<Endpoint>(std::move(packed)); listener.port != 0) {
      listeners.push_back(listener);
      while_connecting.push_back(withhold_sockets_to(listener));
    }
  }
  const auto store = c10::make_intrusive<DetachableStore>(rendezvous.job() + "/gloo");
  store->attach(c10::make_intrusive<SignedStore>("signed", rendezvous.store(), config.signer()));
  const auto detach = c10::make_scope_exit([&] { store->detach(); });
  c10::intrusive_ptr<c10d::Backend> group =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, config.rank, config.world_size, options);
  for (const TcpSocket& socket : tcp_sockets()) {
    if (socket.local == own || std::ranges::count(listeners, socket.peer) != 0) {
      withhold(socket);  // Gloo would also leave it open in a program that this one runs.
    }
    if (socket.is_listening && socket.local == own) {
      // All peers are in. Gloo would keep each stranger's descriptor, and abort with the last.
      ignore_newcomers(socket);
    }
  }
  // In a child, the group's destructor would wait for threads that are not there.
  options->rules.push_back(
      run_in_children([inherited = group.get()] { c10::raw::intrusive_ptr::incref(inherited); }));
  group->setTimeout(gloo_timeout(timeout));
  return group;
}

}  // namespace tensorcall::detail
