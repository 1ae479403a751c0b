#include <algorithm>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/tensorpipe/pipes.h>

namespace tensorcall::detail {
namespace {

constexpr int kMaxPipeRequests = 4;
// A requester that comes later than this finds the listener closed, and asks again.
constexpr std::chrono::seconds kOfferLife{10};
constexpr std::chrono::seconds kLongestWaitForPort{30};

// A request or an offer carries a probe if its sender wants the cross-memory channel.

struct PipeRequest {
  std::string nonce;
  std::optional<MemoryProbe> probe;
};

struct PipeOffer {
  std::string nonce;
  uint16_t port;
  std::optional<MemoryProbe> probe;
};

TensorChannel channel_for(const PipeOffer& offer) {
  return offer.probe ? TensorChannel::Cma : TensorChannel::Basic;
}

}  // namespace

void Pipes::send(Rank to, PipeMessage message) {
  Peer& peer = peers_[to];
  std::unique_lock lock(peer.mutex);
  if (const std::shared_ptr<Pipe> pipe = peer.outgoing) {
    lock.unlock();
    pipe->write(message);
  } else if (!peer.dropped) {
    peer.backlog.push_back(std::move(message));
    lock.unlock();
    open(to);
  }
}

void Pipes::open(Rank to) {
  Peer& peer = peers_[to];
  if (const std::scoped_lock lock(peer.mutex); !std::exchange(peer.wanted, true)) {
    post(to, [this, to] { request(to); });
  }
}

bool Pipes::is_open(Rank to) {
  const std::scoped_lock lock(peers_[to].mutex);
  return peers_[to].outgoing != nullptr;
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

MemoryProbe Pipes::probe_for(Peer& peer) {
  if (peer.marker.empty()) {
    peer.marker = random_nonce();
  }
  return factory_.probe(peer.marker);
}

void Pipes::request(Rank rank) {
  Peer& peer = peers_[rank];
  abandon(peer.requested);
  if (peer.outgoing) {
    return;
  }
  ++peer.requests;
  peer.requested.nonce = random_nonce();
  PipeRequest request{peer.requested.nonce, std::nullopt};
  if (peer.config.nearby) {
    request.probe = probe_for(peer);
  }
  shared_.owner.send_on_link(rank, control_message(ControlKind::PipeRequest, request, set_));
}

void Pipes::on_request(Rank from, Bytes body) {
  peers_[from].postponed = std::move(body);
  peers_[from].postponed_until = Clock::now() + kLongestWaitForPort;
  offer(from);
}

void Pipes::offer(Rank rank) {
  Peer& peer = peers_[rank];
  const auto request = unpack<PipeRequest>(peer.postponed);
  PipeOffer offer{request.nonce, 0, std::nullopt};
  if (request.probe && peer.config.nearby) {
    if (request.probe->succeeds()) {
      offer.probe = probe_for(peer);
    } else {
      give_up_cross_memory(peer);
    }
  }
  abandon(peer.offered);
  try {
    peer.offered = {request.nonce, factory_.listen(channel_for(offer), attempts_under_way()),
                    nullptr, Clock::now() + kOfferLife, offer.probe ? request.probe : std::nullopt};
  } catch (const OverloadedError&) {
    if (Clock::now() < peer.postponed_until) {
      return;  // Other attempts hold the ports or descriptors, and only for a moment.
    }
    throw;
  }
  peer.postponed.clear();
  offer.port = port_of(*peer.offered.listener);
  accept(rank);
  shared_.owner.send_on_link(rank, control_message(ControlKind::PipeOffer, offer, set_));
}

void Pipes::offer_postponed() {
  peers_.for_each([this](Rank rank, const Peer& peer) {
    if (!peer.postponed.empty()) {
      post(rank, [this, rank] {
        if (!peers_[rank].postponed.empty()) {
          offer(rank);
        }
      });
    }
  });
}

size_t Pipes::attempts_under_way() const {
  size_t count = 0;
  peers_.for_each([&](Rank, const Peer& peer) {
    count += (peer.offered.listener ? 1 : 0) + (peer.requested.pipe ? 1 : 0);
  });
  return count;
}

void Pipes::on_tick() {
  peers_.for_each([now = Clock::now()](Rank, Peer& peer) {
    if (peer.offered.expiry <= now) {
      abandon(peer.offered);
    }
  });
  offer_postponed();
}

void Pipes::accept(Rank rank) {
  const Attempt& offered = peers_[rank].offered;
  offered.listener->accept(
      [this, rank, nonce = offered.nonce](const tensorpipe::Error& error,
                                          const std::shared_ptr<tensorpipe::Pipe>& pipe) {
        post(rank, [this, rank, nonce, failed = static_cast<bool>(error), pipe] {
          Attempt& attempt = peers_[rank].offered;
          if (attempt.nonce != nonce) {
            return;
          }
          if (failed) {
            abandon(attempt);  // The requester's pipe fails in turn, and it asks again.
          } else {
            attempt.pipe = adopt(rank, pipe);
          }
        });
      });
}

void Pipes::on_offer(Rank from, Bytes body) {
  const auto offer = unpack<PipeOffer>(std::move(body));
  Peer& peer = peers_[from];
  if (offer.nonce != peer.requested.nonce) {
    return;
  }
  if (offer.probe && !offer.probe->succeeds()) {
    give_up_cross_memory(peer);
    request(from);
    return;
  }
  peer.requested.probe = offer.probe;
  peer.requested.pipe =
      adopt(from, factory_.connect(channel_for(offer), {peer.config.address, offer.port},
                                   attempts_under_way()));
  peer.requested.pipe->write(PipeMessage::whole(0, {{}, offer.nonce}));
}

void Pipes::give_up_cross_memory(Peer& peer) const {
  peer.config.nearby = false;
  log_warning(shared_.self.name, "cannot read the memory of " + peer.config.name +
                                     ", so large tensors go over a socket");
}

std::shared_ptr<Pipe> Pipes::adopt(Rank rank, std::shared_ptr<tensorpipe::Pipe> pipe) {
  Pipe::Callbacks callbacks{
      [this, rank](const std::shared_ptr<Pipe>& source, uint64_t placeholder, Message message) {
        post(rank, [this, rank, source, placeholder, message = std::move(message)]() mutable {
          on_message(rank, source, placeholder, std::move(message));
        });
      },
      [this, rank](const std::shared_ptr<Pipe>& source, const std::string& cause) {
        post(rank, [this, rank, source, cause] { on_failure(rank, source, cause); });
      },
      [this, rank](uint64_t serial, c10::function_ref<Message()> make_room) {
        return shared_.reassembler.reassemble(rank, serial, make_room);
      }};
  auto adopted =
      std::make_shared<Pipe>(std::move(pipe), shared_.config.buffers, shared_.config.limits,
                             factory_.for_devices().channels, std::move(callbacks));
  adopted->start_reading();
  return adopted;
}

void Pipes::on_message(Rank rank, const std::shared_ptr<Pipe>& pipe, uint64_t placeholder,
                       Message message) {
  Peer& peer = peers_[rank];
  if (const auto known = peer.established.find(pipe); known != peer.established.end()) {
    if (const auto& probe = known->second;
        probe && !bulk_of(message).empty() && !probe->succeeds()) {
      throw_sender_gone();
    }
    shared_.owner.on_pipe_message(rank, placeholder, std::move(message));
  } else if (pipe == peer.offered.pipe && message.body == peer.offered.nonce) {
    pipe->write(PipeMessage::whole(0, std::move(message)));
    establish(rank, peer.offered);
    offer_postponed();
  } else if (pipe == peer.requested.pipe && message.body == peer.requested.nonce) {
    establish(rank, peer.requested);
  } else {
    pipe->close();
  }
}

void Pipes::on_failure(Rank rank, const std::shared_ptr<Pipe>& pipe, const std::string& cause) {
  Peer& peer = peers_[rank];
  if (pipe == peer.offered.pipe) {
    abandon(peer.offered);
  } else if (pipe == peer.requested.pipe && peer.requests < kMaxPipeRequests) {
    request(rank);
  } else if (pipe == peer.requested.pipe || peer.established.contains(pipe)) {
    throw PeerLostError(cause);
  }
}

void Pipes::establish(Rank rank, Attempt& attempt) {
  Peer& peer = peers_[rank];
  const auto announce = [&](TensorChannel opened) {
    log_debug(shared_.self.name,
              "opened a " + to_string(opened) + " pipe with " + peer.config.name);
    shared_.owner.on_pipe_open(rank, opened);
  };
  announce(attempt.probe ? TensorChannel::Cma : TensorChannel::Basic);
  for (const DeviceChannels::Kind* kind : factory_.for_devices().list()) {
    announce(kind->channel);
  }
  const std::shared_ptr<Pipe> pipe = std::move(attempt.pipe);
  peer.established.emplace(pipe, std::move(attempt.probe));
  abandon(attempt);
  // Senders keep adding to the backlog until it is empty, so nothing overtakes it.
  while (!peer.outgoing) {
    std::unique_lock lock(peer.mutex);
    auto backlog = std::exchange(peer.backlog, {});
    if (backlog.empty()) {
      peer.outgoing = pipe;
    }
    lock.unlock();
    for (const PipeMessage& message : backlog) {
      pipe->write(message);
    }
  }
}

void Pipes::abandon(Attempt& attempt) {
  if (attempt.pipe) {
    attempt.pipe->close();
  }
  attempt = {};  // A listener closes when it is destroyed.
}

void Pipes::drop(Rank rank) {
  Peer& peer = peers_[rank];
  std::unique_lock lock(peer.mutex);
  peer.dropped = true;
  peer.outgoing.reset();
  const auto unsent = std::exchange(peer.backlog, {});
  lock.unlock();
  peer.postponed.clear();
  std::ranges::fill(peer.marker, '\0');
  publish_wipe();
  abandon(peer.requested);
  abandon(peer.offered);
  for (const auto& [pipe, probe] : std::exchange(peer.established, {})) {
    pipe->close();
  }
}

void Pipes::close() {
  peers_.for_each([this](Rank rank, Peer&) { drop(rank); });
  factory_.close();
}

}  // namespace tensorcall::detail
