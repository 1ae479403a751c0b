#include <filesystem>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/interfaces.h>
#include <tensorcall/transport/tensorpipe/pipe_factory.h>

namespace tensorcall::detail {
namespace {

namespace tpt = tensorpipe::transport;
using ConnectionPtr = std::shared_ptr<tpt::Connection>;

/// Reads what `Endpoint::to_string` writes.
Endpoint endpoint_in(const std::string& text) {
  const size_t colon = text.rfind(':');
  const size_t bracket = text.starts_with('[') ? 1 : 0;
  return {text.substr(bracket, colon - 2 * bracket),
          parse_port(text.substr(colon + 1)).value_or(0)};
}

/// Returns the same connection, through a pointer that keeps the rule too.
ConnectionPtr with_rule(ConnectionPtr connection, ForkRule rule) {
  tpt::Connection* const pointer = connection.get();
  return {
      std::make_shared<std::pair<ForkRule, ConnectionPtr>>(std::move(rule), std::move(connection)),
      pointer};
}

class SocketListener final : public tpt::Listener {
 public:
  SocketListener(tpt::Context& context, Endpoint endpoint) : endpoint_(std::move(endpoint)) {
    // Picking the port here saves reading it from TensorPipe's text. This socket keeps it from
    // others until TensorPipe listens, which `addr` waits for.
    Descriptor holder;
    if (endpoint_.port == 0) {
      holder = bind_to(endpoint_);
      endpoint_ = local_endpoint(holder);
    }
    rule_ = withhold_sockets_at(endpoint_);
    inner_ = context.listen(endpoint_.to_string());
    inner_->addr();
  }

  void accept(std::function<void(const tensorpipe::Error&, ConnectionPtr)> callback) override {
    inner_->accept([callback = std::move(callback), rule = rule_](const tensorpipe::Error& error,
                                                                  ConnectionPtr connection) {
      callback(error, with_rule(std::move(connection), rule));
    });
  }
  std::string addr() const override { return endpoint_.to_string(); }
  void setId(std::string id) override { inner_->setId(std::move(id)); }
  void close() override { inner_->close(); }

 private:
  Endpoint endpoint_;
  ForkRule rule_;
  std::shared_ptr<tpt::Listener> inner_;
};

/// TensorPipe's TCP transport, with two things put right. A listener's address does not depend on
/// the global locale, which would make a port "44,373". And no forked child gets its sockets.
class SocketTransport final : public tpt::Context {
 public:
  ConnectionPtr connect(std::string address) override {
    ForkRule rule = withhold_sockets_to(endpoint_in(address));
    return with_rule(inner_->connect(std::move(address)), std::move(rule));
  }
  std::shared_ptr<tpt::Listener> listen(std::string address) override {
    return std::make_shared<SocketListener>(*inner_, endpoint_in(address));
  }
  bool isViable() const override { return inner_->isViable(); }
  const std::string& domainDescriptor() const override { return inner_->domainDescriptor(); }
  void setId(std::string id) override { inner_->setId(std::move(id)); }
  void close() override { inner_->close(); }
  void join() override { inner_->join(); }

 private:
  const std::shared_ptr<tpt::Context> inner_ = tpt::uv::create();
};

/// When descriptors run out, TensorPipe throws on its own thread, where nothing can catch that. So
/// this check throws first.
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
  context(TensorChannel::Cma);  // Under Yama, creating the channel is what admits readers.
  return {::getpid(), reinterpret_cast<uint64_t>(marker.data()), marker};
}

std::shared_ptr<tensorpipe::Listener> PipeFactory::listen(TensorChannel channel,
                                                          size_t unfinished) {
  check_spare_descriptors(unfinished);
  const PortLease lease(address_, ports_);
  auto listener = context(channel).listen({"uv://" + lease.endpoint.to_string()});
  port_of(*listener);  // Waits until it listens, so that the lease can end.
  return listener;
}

std::shared_ptr<tensorpipe::Pipe> PipeFactory::connect(TensorChannel channel,
                                                       const Endpoint& endpoint,
                                                       size_t unfinished) {
  check_spare_descriptors(unfinished);
  local_address_towards(endpoint.address);  // TensorPipe would abort for want of a route, too.
  return context(channel).connect("uv://" + endpoint.to_string());
}

tensorpipe::Context& PipeFactory::context(TensorChannel channel) {
  auto& context = contexts_[channel == TensorChannel::Cma ? 1 : 0];
  if (!context) {
    check_spare_descriptors(0);
    const SigpipeBlock block;
    context = std::make_shared<tensorpipe::Context>();
    context->registerTransport(0, "uv", std::make_shared<SocketTransport>());
    context->registerChannel(0, "basic", tensorpipe::channel::basic::create());
#if TENSORPIPE_HAS_CMA_CHANNEL
    if (channel == TensorChannel::Cma) {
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
