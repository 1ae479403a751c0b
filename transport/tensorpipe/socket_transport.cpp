#include <functional>
#include <string>
#include <utility>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/transport/tensorpipe/interfaces.h>
#include <tensorcall/transport/tensorpipe/socket_transport.h>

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

/// The same connection, through a pointer that keeps the rule too.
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

}  // namespace

std::shared_ptr<tensorpipe::transport::Context> make_socket_transport() {
  return std::make_shared<SocketTransport>();
}

}  // namespace tensorcall::detail
