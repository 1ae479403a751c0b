#include <tensorcall/transport/tensorpipe/pipe_network.h>

namespace tensorcall::detail {
namespace {

constexpr const char* kNetworkClosed = "the worker has stopped";

tensorpipe::Error pipe_error_of(const Multiplexer::Cause& cause) {
  return cause ? make_pipe_error(*cause) : tensorpipe::Error();
}

}  // namespace

class PipeNetwork::Channel final : public tensorpipe::transport::Connection {
 public:
  Channel(std::shared_ptr<PipeNetwork> network, Rank peer, uint32_t id)
      : network_(std::move(network)), peer_(peer), id_(id) {}
  ~Channel() override { network_->drop(peer_); }

  void read(Received received) override {
    read_note([received = std::move(received)](const auto& cause, std::string_view note) {
      received(pipe_error_of(cause), note.data(), note.size());
    });
  }

  void read(void* to, size_t size, Received received) override {
    if (size == 0) {
      return read(std::move(received));
    }
    network_->post(peer_, [id = id_, to, size, received = std::move(received)](Multiplexer& peer) {
      peer.read(id, static_cast<char*>(to), size, [to, size, received](const auto& cause) {
        received(pipe_error_of(cause), to, size);
      });
    });
  }

  void write(const void* from, size_t size, Done done) override {
    // Channels signal with empty writes, and may read them late. Data would hold up all behind it.
    if (size == 0) {
      return write_note({}, std::move(done));
    }
    network_->post(peer_, [id = id_, from, size, done = std::move(done)](Multiplexer& peer) {
      peer.write(id, {static_cast<const char*>(from), size},
                 [done](const auto& cause) { done(pipe_error_of(cause)); });
    });
  }

  void read(tensorpipe::AbstractNopHolder& to, Done done) override {
    read_note([&to, done = std::move(done)](const auto& cause, std::string_view note) {
      tensorpipe::NopReader reader{note.data(), note.size()};
      done(pipe_error_of(!cause && to.read(reader).error != 0
                             ? "TensorPipe cannot read what it was sent"
                             : cause));
    });
  }

  void write(const tensorpipe::AbstractNopHolder& from, Done done) override {
    Bytes note(from.getSize(), '\0');
    tensorpipe::NopWriter writer{note.data(), note.size()};
    from.write(writer);  // It fails only for want of room.
    write_note(std::move(note), std::move(done));
  }

  void setId(std::string /*id*/) override {}
  void close() override { network_->drop(peer_); }

 private:
  void read_note(Multiplexer::NoteReader reader) {
    network_->post(peer_, [id = id_, reader = std::move(reader)](Multiplexer& peer) mutable {
      peer.read_note(id, std::move(reader));
    });
  }

  /// A failure shows in the read that a pipe always has waiting.
  void write_note(Bytes note, Done done) {
    network_->post(peer_, [id = id_, note = std::move(note),
                           done = std::move(done)](Multiplexer& peer) mutable {
      peer.write_note(id, std::move(note));
      done(tensorpipe::Error());
    });
  }

  const std::shared_ptr<PipeNetwork> network_;
  const Rank peer_;
  const uint32_t id_;
};

class PipeNetwork::Acceptor final : public tensorpipe::transport::Listener {
 public:
  explicit Acceptor(std::shared_ptr<PipeNetwork> network) : network_(std::move(network)) {}

  void accept(Accept accept) override {
    network_->loop_->post([network = network_, accept = std::move(accept)] {
      network->accepts_.push_back(accept);
      network->hand_out_channels();
    });
  }
  std::string addr() const override { return std::to_string(network_->self_); }
  void setId(std::string /*id*/) override {}
  void close() override { network_->close(); }

 private:
  const std::shared_ptr<PipeNetwork> network_;
};

Multiplexer& PipeNetwork::multiplexer_for(Rank rank) {
  std::optional<Multiplexer>& multiplexer = peers_[rank].multiplexer;
  if (!multiplexer) {
    // TensorPipe's listener fails for good if one connection ends before its first message. So it
    // gets a channel only once that message is there.
    const auto on_channel = [this, rank](uint32_t id) {
      unaccepted_.push_back(std::make_shared<Channel>(shared_from_this(), rank, id));
      hand_out_channels();
    };
    multiplexer.emplace(*loop_,
                        Multiplexer::Callbacks{std::bind_front(callbacks_.dial, rank), on_channel,
                                               std::bind_front(callbacks_.on_violation, rank)});
    if (is_closed_) {
      multiplexer->fail(kNetworkClosed);
    }
  }
  return *multiplexer;
}

void PipeNetwork::post(Rank rank, std::function<void(Multiplexer&)> step) {
  loop_->post([self = shared_from_this(), rank, step = std::move(step)] {
    step(self->multiplexer_for(rank));
    // The steps that are queued by now get one system call between them.
    if (Peer& peer = self->peers_[rank]; !std::exchange(peer.is_pump_due, true)) {
      self->loop_->post([self, &peer] {
        peer.is_pump_due = false;
        peer.multiplexer->pump();
      });
    }
  });
}

void PipeNetwork::hand_out_channels() {
  while (!accepts_.empty() && (is_closed_ || !unaccepted_.empty())) {
    const Accept accept = std::move(accepts_.front());
    accepts_.pop_front();
    if (is_closed_) {
      accept(make_pipe_error(kNetworkClosed), nullptr);
    } else {
      accept(tensorpipe::Error(), std::move(unaccepted_.front()));
      unaccepted_.pop_front();
    }
  }
}

void PipeNetwork::attach(std::shared_ptr<Connection> connection) {
  const Rank rank = connection->terms().peer;
  loop_->post([self = shared_from_this(), rank, connection = std::move(connection)] {
    self->multiplexer_for(rank).attach(connection);
  });
}

void PipeNetwork::drop(Rank peer) {
  loop_->post([self = shared_from_this(), peer] {
    if (const auto found = self->peers_.find(peer); found != self->peers_.end()) {
      found->second.multiplexer->fail("it was closed");
    }
  });
}

std::shared_ptr<tensorpipe::transport::Connection> PipeNetwork::connect(std::string address) {
  const Rank peer = std::stoi(address);
  post(peer, [this, peer](Multiplexer& /*multiplexer*/) {
    if (!is_closed_) {
      callbacks_.dial(peer, 0);
    }
  });
  // The two sides number their channels apart.
  const uint32_t id = 2 * channels_opened_++ + (self_ < peer ? 0 : 1);
  return std::make_shared<Channel>(shared_from_this(), peer, id);
}

std::shared_ptr<tensorpipe::transport::Listener> PipeNetwork::listen(std::string /*address*/) {
  return std::make_shared<Acceptor>(shared_from_this());
}

void PipeNetwork::close() {
  loop_->post([self = shared_from_this()] {
    self->is_closed_ = true;
    self->unaccepted_.clear();
    self->hand_out_channels();
    for (auto& [rank, peer] : self->peers_) {
      peer.multiplexer->fail(kNetworkClosed);
    }
  });
}

void PipeNetwork::join() {
  close();
  loop_->finish_tasks();
}

}  // namespace tensorcall::detail
