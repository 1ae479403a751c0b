#include <cerrno>
#include <sys/socket.h>
#include <system_error>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/link.h>

namespace tensorcall::detail {

Link::Link(Owner& owner, Poller& poller, const Credentials& credentials, std::optional<Rank> peer)
    : owner_(owner),
      poller_(poller),
      is_dialer_(peer.has_value()),
      handshake_(credentials, peer),
      writer_(socket_, [this](bool wanted) { poller_.watch_writes(socket_, *this, wanted); }) {}

void Link::start(Descriptor socket, bool wants_ring) {
  wants_ring_ = wants_ring;
  socket_ = std::move(socket);
  poller_.watch(socket_, *this);
  if (is_dialer_) {
    // Writing before the connection is made could swallow the reason that it failed.
    writer_.wait_for_socket();
    writer_.send_before_open(handshake_.hello());
  }
}

void Link::close() {
  if (std::exchange(state_, State::Closed) == State::OnSocket) {
    poller_.count_busy_sockets(-1);
  }
  watch_ring(false);
  writer_.close();
  if (socket_) {
    poller_.forget(socket_);
    // A sender may still be using the descriptor, so only the destructor gives up its number.
    ::shutdown(socket_.get(), SHUT_RDWR);
  }
}

void Link::on_ready(bool readable, bool writable) {
  try {
    if (readable && state_ != State::Closed) {
      receive_from_socket();
    }
  } catch (const std::exception& error) {
    drain();
    owner_.on_link_failed(*this, error.what());
  }
  if (writable || state_ == State::OnRing) {
    writer_.on_room();
  }
}

int Link::poll_ring() try {
  ring_->ask_for_waking(false);
  delivered_ = 0;
  receive_from_ring();
  return delivered_;
} catch (const std::exception& error) {
  owner_.on_link_failed(*this, error.what());
  return 0;
}

bool Link::request_wakeup() {
  ring_->ask_for_waking(true);
  return !ring_->has_data();
}

void Link::on_tick() {
  // Pollers look at every ring that is watched, so one that has gone quiet is left to its socket.
  if (ring_is_watched_ && !std::exchange(ring_was_used_, false) && request_wakeup()) {
    watch_ring(false);
  }
}

void Link::watch_ring(bool wanted) {
  if (std::exchange(ring_is_watched_, wanted) != wanted) {
    wanted ? poller_.watch(*this) : poller_.forget(*this);
  }
}

void Link::drain() {
  try {
    while (state_ == State::OnRing ? receive_from_ring()
                                   : state_ == State::OnSocket && receive_from_socket()) {
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its end was expected.
  }
}

bool Link::receive_from_socket() {
  const std::span<char> space = parser_.space();
  const ssize_t size = ::recv(socket_.get(), space.data(), space.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
    return false;
  }
  if (size <= 0) {
    throw PeerLostError(size == 0 ? "it closed the connection"
                                  : std::generic_category().message(errno));
  }
  if (state_ == State::OnRing) {
    watch_ring(true);  // The bytes only say that the ring needs a look.
  } else {
    parser_.commit(static_cast<size_t>(size));
    deliver_frames();
  }
  return true;
}

bool Link::receive_from_ring() {
  if (!ring_->has_data()) {
    return false;
  }
  ring_was_used_ = true;
  parser_.commit(ring_->read_some(parser_.space()));
  if (ring_->writer_needs_waking()) {
    writer_.wake_peer();
  }
  deliver_frames();
  return true;
}

void Link::deliver_frames() {
  while (state_ != State::Closed) {
    auto message = parser_.next(handshake_.done() ? kMaxFrameBodyBytes : Handshake::kMaxBodyBytes);
    if (!message) {
      return;
    }
    if (const auto from = peer(); state_ == State::Handshake || !from) {
      continue_handshake(std::move(*message));
    } else if (state_ == State::Choosing) {
      choose_carrier(std::move(*message));
    } else {
      delivered_ += state_ == State::OnRing ? 1 : 0;
      owner_.on_link_message(*from, std::move(*message));
    }
  }
}

void Link::continue_handshake(Message message) {
  try {
    if (const auto answer = handshake_.receive(std::move(message))) {
      writer_.send_before_open(*answer);
    }
  } catch (const ProtocolError& error) {
    if (!is_dialer_) {
      writer_.send_before_open(Handshake::refusal(error.what()));
    }
    throw;
  }
  if (!handshake_.done()) {
    return;
  }
  state_ = State::Choosing;
  if (is_dialer_) {
    ring_ = wants_ring_ ? Ring::create() : nullptr;
    writer_.send_before_open(control_message(
        ControlKind::RingOffer, ring_ ? std::optional(ring_->address()) : std::nullopt));
    if (!ring_) {
      open();
    }
  }
}

void Link::choose_carrier(Message message) {
  if (!is_control(message, is_dialer_ ? ControlKind::RingAnswer : ControlKind::RingOffer)) {
    Reader::fail("it comes before the link is open");
  }
  if (is_dialer_) {
    ring_->withdraw_address();
    if (!unpack<bool>(std::move(message.body))) {
      ring_.reset();
    }
  } else if (const auto address = unpack<std::optional<Ring::Address>>(std::move(message.body))) {
    ring_ = wants_ring_ ? Ring::open(*address) : nullptr;
    if (const auto from = peer(); wants_ring_ && !ring_ && from) {
      owner_.on_ring_failed(*from);
    }
    writer_.send_before_open(control_message(ControlKind::RingAnswer, ring_ != nullptr));
  }
  open();
}

void Link::open() {
  if (ring_) {
    state_ = State::OnRing;
    parser_ = {};  // Any further bytes on the socket were only wakeups.
    watch_ring(true);
  } else {
    state_ = State::OnSocket;
    poller_.count_busy_sockets(1);
  }
  writer_.open(ring_.get());
  owner_.on_link_open(*this);
}

}  // namespace tensorcall::detail
