#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/pipe_network.h>
#include <tensorcall/transport/tensorpipe/pipes.h>

namespace tensorcall::detail {
namespace {

constexpr const char* kNetworkName = "tensorcall";

std::string url_of_rank(Rank rank) {
  return std::string(kNetworkName) + "://" + std::to_string(rank);
}

}  // namespace

Pipes::Pipes(uint32_t purpose, const Shared& shared, std::shared_ptr<EventLoop> loop,
             DeviceChannelChoice for_devices)
    : shared_(shared),
      for_devices_(std::move(for_devices)),
      network_(std::make_shared<PipeNetwork>(
          std::move(loop), shared.own_rank,
          PipeNetwork::Callbacks{[this, purpose](Rank peer, uint64_t broken) {
                                   shared_.port.dial(peer, purpose, broken);
                                 },
                                 [this](Rank peer, const std::string& cause) {
                                   post(peer, [cause] { throw ProtocolError(cause); });
                                 }})),
      // The name is how the other end of a pipe learns whose it is.
      context_(std::make_shared<tensorpipe::Context>(
          tensorpipe::ContextOptions().name(std::to_string(shared.own_rank)))) {
  context_->registerTransport(0, kNetworkName, network_);
  context_->registerChannel(0, "basic", tensorpipe::channel::basic::create());
  // The highest priority wins, and no two may have the same.
  auto priority = static_cast<int64_t>(KindSet().size());
  for (const DeviceChannels::Kind* kind : for_devices_.list()) {
    context_->registerChannel(priority--, to_string(kind->channel),
                              start_guarded(for_devices_, *kind));
  }
  listener_ = context_->listen({url_of_rank(shared.own_rank)});
  accept();
}

void Pipes::send(Rank to, uint64_t placeholder, Message message) {
  if (const std::shared_ptr<Pipe> pipe = pipe_to(to)) {
    pipe->write(placeholder, std::move(message));
  }
}

// TensorPipe may run callbacks in here, and ours take none of these locks.
std::shared_ptr<Pipe> Pipes::pipe_to(Rank rank) {
  Peer& peer = peers_[rank];
  const std::scoped_lock lock(peer.mutex);
  if (!peer.outgoing && !peer.dropped) {
    const std::scoped_lock while_open(context_mutex_);
    peer.outgoing = context_ ? adopt(rank, context_->connect(url_of_rank(rank))) : nullptr;
  }
  return peer.outgoing;
}

void Pipes::accept() {
  listener_->accept([this](const tensorpipe::Error& error, std::shared_ptr<tensorpipe::Pipe> pipe) {
    if (error) {
      return;
    }
    const Rank rank = std::stoi(pipe->getRemoteName());
    shared_.poller.post([this] { accept(); });
    post(rank, [this, rank, pipe = std::move(pipe)] {
      // TensorPipe does not say when a pipe is open, so a first message does.
      peers_[rank]
          .incoming.emplace_back(adopt(rank, pipe))
          ->write(0, {make_header(ServiceId::Transport, ControlKind::PipeOpen)});
    });
  });
}

void Pipes::post(Rank rank, std::function<void()> step) {
  shared_.poller.post([this, rank, step = std::move(step)] {
    try {
      if (!peers_[rank].dropped) {
        step();
      }
    } catch (const std::exception& error) {
      shared_.owner.on_pipe_failed(rank, error.what());
    }
  });
}

std::shared_ptr<Pipe> Pipes::adopt(Rank rank, std::shared_ptr<tensorpipe::Pipe> pipe) {
  Pipe::Callbacks callbacks{
      [this, rank](uint64_t placeholder, Message message) {
        post(rank, [this, rank, placeholder, message = std::move(message)]() mutable {
          if (is_control(message, ControlKind::PipeOpen)) {
            peers_[rank].is_open = true;
          } else {
            shared_.owner.on_bulk_message(rank, placeholder, std::move(message));
          }
        });
      },
      [this, rank](const std::string& cause) {
        post(rank, [cause] { throw PeerLostError(cause); });
      }};
  auto adopted =
      std::make_shared<Pipe>(std::move(pipe), shared_.config.buffers, shared_.config.limits,
                             for_devices_.channels, std::move(callbacks));
  shared_.owner.on_channel_used(rank, TensorChannel::Basic);
  for (const DeviceChannels::Kind* kind : for_devices_.list()) {
    shared_.owner.on_channel_used(rank, kind->channel);
  }
  adopted->start_reading();
  return adopted;
}

void Pipes::on_connection(std::shared_ptr<Connection> connection) {
  network_->attach(std::move(connection));
}

void Pipes::drop(Rank rank) {
  Peer& peer = peers_[rank];
  std::vector<std::shared_ptr<Pipe>> pipes = std::exchange(peer.incoming, {});
  {
    const std::scoped_lock lock(peer.mutex);
    peer.dropped = true;
    peer.is_open = false;
    if (peer.outgoing) {
      pipes.push_back(std::exchange(peer.outgoing, nullptr));
    }
  }
  for (const std::shared_ptr<Pipe>& pipe : pipes) {
    pipe->close();
  }
  network_->drop(rank);
}

void Pipes::close() {
  std::unique_lock lock(context_mutex_);
  const std::shared_ptr<tensorpipe::Context> context = std::exchange(context_, nullptr);
  lock.unlock();
  if (context) {
    peers_.for_each([this](Rank rank, Peer&) { drop(rank); });
    listener_.reset();
    context->join();
  }
}

}  // namespace tensorcall::detail
