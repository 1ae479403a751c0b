#include <filesystem>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/pipe_factory.h>
#include <tensorcall/transport/tensorpipe/socket_transport.h>

namespace tensorcall::detail {
namespace {

/// TensorPipe meets a lack of descriptors with an exception on its own thread, where nothing can
/// catch it. This meets it first.
void check_spare_descriptors(size_t unfinished) {
  constexpr size_t kForOnePipe = 5;
  constexpr size_t kMargin = 16;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  std::error_code error;
  const auto open = static_cast<size_t>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", error), {}));
  if (error == std::errc::too_many_files_open ||
      open + kForOnePipe * (unfinished + 1) + kMargin > limit.rlim_cur) {
    throw OverloadedError("too few file descriptors are left for a pipe; raise ulimit -n from " +
                          std::to_string(limit.rlim_cur));
  }
}

}  // namespace

PipeFactory::PipeFactory(std::string address, std::optional<PortRange> ports,
                         DeviceChannelChoice for_devices)
    : address_(std::move(address)), ports_(ports), for_devices_(std::move(for_devices)) {}

MemoryProbe PipeFactory::probe(const std::string& marker) {
  context(Channel::CrossMemory);  // Under Yama, creating the channel is what admits readers.
  return {::getpid(), reinterpret_cast<uint64_t>(marker.data()), marker};
}

std::shared_ptr<tensorpipe::Listener> PipeFactory::listen(Channel channel, size_t unfinished) {
  check_spare_descriptors(unfinished);
  const PortLease lease(address_, ports_);
  auto listener = context(channel).listen({"uv://" + lease.endpoint.to_string()});
  port_of(*listener);  // Waits until it listens, so that the lease can end.
  return listener;
}

std::shared_ptr<tensorpipe::Pipe> PipeFactory::connect(Channel channel, const Endpoint& endpoint,
                                                       size_t unfinished) {
  check_spare_descriptors(unfinished);
  local_address_towards(endpoint.address);  // TensorPipe would abort for want of a route, too.
  return context(channel).connect("uv://" + endpoint.to_string());
}

tensorpipe::Context& PipeFactory::context(Channel channel) {
  auto& context = contexts_.at(static_cast<size_t>(channel));
  if (!context) {
    check_spare_descriptors(0);
    const SigpipeBlock block;
    context = std::make_shared<tensorpipe::Context>();
    context->registerTransport(0, "uv", make_socket_transport());
    context->registerChannel(0, "basic", tensorpipe::channel::basic::create());
#if TENSORPIPE_HAS_CMA_CHANNEL
    if (channel == Channel::CrossMemory) {
      context->registerChannel(1, "cma", tensorpipe::channel::cma::create());
    }
#endif
    // The highest priority wins, and no two may have the same.
    int64_t priority = 1 + static_cast<int64_t>(KindSet().size());
    for (const DeviceChannels::Kind* kind : for_devices_.list()) {
      context->registerChannel(priority--, to_string(kind->channel),
                               start_guarded(for_devices_, *kind));
    }
  }
  return *context;
}

void PipeFactory::close() {
  for (auto& context : contexts_) {
    if (context) {
      context->join();
      context.reset();
    }
  }
}

uint16_t port_of(const tensorpipe::Listener& listener) {
  const std::string& address = listener.address("uv");
  return static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
}

}  // namespace tensorcall::detail
