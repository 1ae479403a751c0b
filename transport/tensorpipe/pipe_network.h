#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include <tensorpipe/transport/context.h>

#include <tensorcall/transport/connection/multiplexer.h>
#include <tensorcall/transport/tensorpipe/interfaces.h>

namespace tensorcall::detail {

/// What TensorPipe has in place of a network. Its connections are the channels of a Multiplexer for
/// each peer, and an address is a rank. So it opens no socket, sees no byte of a stranger's, and
/// never learns that a connection has broken.
///
/// A failed pipe costs its peer, so closing one of TensorPipe's connections fails all to that peer.
///
/// Any thread may call any method, which posts its work to the loop. The state is the loop's.
class PipeNetwork final : public tensorpipe::transport::Context,
                          public std::enable_shared_from_this<PipeNetwork> {
 public:
  /// These run on the loop.
  struct Callbacks {
    /// See `Port::dial`.
    std::function<void(Rank peer, uint64_t broken)> dial;
    std::function<void(Rank peer, const std::string& cause)> on_violation;
  };

  PipeNetwork(std::shared_ptr<EventLoop> loop, Rank self, Callbacks callbacks)
      : loop_(std::move(loop)), self_(self), callbacks_(std::move(callbacks)) {}

  void attach(std::shared_ptr<Connection> connection);
  /// Fails the connections to a peer, for good.
  void drop(Rank peer);

  std::shared_ptr<tensorpipe::transport::Connection> connect(std::string address) override;
  std::shared_ptr<tensorpipe::transport::Listener> listen(std::string address) override;
  bool isViable() const override { return true; }
  const std::string& domainDescriptor() const override { return domain_; }
  void setId(std::string /*id*/) override {}
  void close() override;
  /// The loop itself must not call this.
  void join() override;

 private:
  class Channel;
  class Acceptor;
  using ChannelPtr = std::shared_ptr<tensorpipe::transport::Connection>;
  using Accept = std::function<void(const tensorpipe::Error&, ChannelPtr)>;

  struct Peer {
    std::optional<Multiplexer> multiplexer;
    bool is_pump_due = false;
  };

  /// Runs the step on the loop, and then has the peer's multiplexer do what has come of it.
  void post(Rank rank, std::function<void(Multiplexer&)> step);
  Multiplexer& multiplexer_for(Rank rank);
  void hand_out_channels();

  const std::shared_ptr<EventLoop> loop_;
  const Rank self_;
  const Callbacks callbacks_;
  const std::string domain_ = "tensorcall";
  std::atomic<uint32_t> channels_opened_ = 0;

  std::map<Rank, Peer> peers_;
  std::deque<ChannelPtr> unaccepted_;
  std::deque<Accept> accepts_;
  bool is_closed_ = false;
};

}  // namespace tensorcall::detail
