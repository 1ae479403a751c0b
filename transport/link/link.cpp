#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/link.h>

namespace tensorcall::detail {
namespace {

// An acknowledgment is due after the first of these. It waits for a message to go with, until the
// second has gathered.
constexpr uint64_t kBytesPerAcknowledgment = uint64_t{16} << 10U;
constexpr uint64_t kBytesPerUrgentAcknowledgment = uint64_t{1} << 20U;

}  // namespace

Link::Link(Owner& owner, Poller& poller, Rank self, Rank peer)
    : owner_(owner),
      poller_(poller),
      peer_(peer),
      offers_ring_(self < peer),
      socket_writer_([this](const Descriptor& socket, bool wanted) {
        poller_.watch_writes(socket, *this, wanted);
      }) {}

void Link::attach(std::shared_ptr<Connection> connection) {
  detach();
  connection_ = std::move(connection);
  poller_.watch(connection_->socket(), *this);
  socket_writer_.attach(*connection_, received_);
  reported_ = received_;
  if (state_ == State::New) {
    state_ = State::Choosing;
    if (offers_ring_) {
      offer_ring();
    }
  }
  on_ready(true, false);  // The handshake may have read ahead.
}

void Link::detach() {
  socket_writer_.detach();
  if (connection_) {
    poller_.forget(connection_->socket());
    std::exchange(connection_, nullptr)->shut_down();
  }
  is_resumed_ = false;
  socket_parser_ = {};  // The peer sends a frame that was cut off again.
}

void Link::close() {
  if (std::exchange(state_, State::Closed) == State::OnSocket) {
    poller_.count_busy_sockets(-1);
  }
  watch_ring(false);
  detach();
}

void Link::on_ready(bool readable, bool writable) {
  try {
    // No event announces the bytes that a connection has taken from its socket.
    for (bool is_due = readable; is_due && connection_;) {
      is_due = receive_from_socket() && connection_ && connection_->has_input();
    }
  } catch (const ConnectionBroken&) {
    const uint64_t generation = connection_->terms().generation;
    detach();
    owner_.on_link_broken(peer_, generation);
  } catch (const std::exception& error) {
    owner_.on_link_failed(peer_, error.what());
  }
  if (writable) {
    socket_writer_.on_room();
  }
}

int Link::poll_ring() try {
  ring_->ask_for_waking(false);
  delivered_ = 0;
  receive_from_ring();
  return delivered_;
} catch (const std::exception& error) {
  owner_.on_link_failed(peer_, error.what());
  return 0;
}

bool Link::request_wakeup() {
  ring_->ask_for_waking(true);
  return !ring_->has_data();
}

void Link::on_tick() {
  // The peer keeps the last batch of a burst, which can be large, until all of it is acknowledged.
  if (std::exchange(had_burst_, false)) {
    reported_ = received_;
    socket_writer_.send(
        {make_header(ServiceId::Transport, ControlKind::Acknowledgment, received_)});
  }
  if (connection_ && connection_->awaits_bytes()) {
    on_ready(true, false);
  }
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
  for (const auto receive : {&Link::receive_from_socket, &Link::receive_from_ring}) {
    try {
      while ((this->*receive)()) {
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its end was expected.
    }
  }
}

bool Link::receive_from_socket() {
  const size_t size = connection_ ? connection_->read(socket_parser_.space()) : 0;
  socket_parser_.commit(size);
  while (auto message = socket_parser_.next()) {
    on_socket_frame(std::move(*message));
  }
  acknowledge();
  return size != 0;
}

void Link::on_socket_frame(Message message) {
  if (!std::exchange(is_resumed_, true)) {
    if (!is_control(message, ControlKind::Resume)) {
      Reader::fail("it comes before the link has resumed");
    }
    socket_writer_.resume(message.header.id);
    return;
  }
  received_ += kFramePrefixBytes + message.body.size();
  if (is_control(message, ControlKind::Acknowledgment)) {
    socket_writer_.acknowledge(message.header.id);
  } else if (state_ == State::Choosing) {
    choose_carrier(std::move(message));
  } else if (state_ == State::OnSocket) {
    owner_.on_link_message(peer_, std::move(message));
  } else {
    watch_ring(true);  // The frame only says that the ring needs a look.
    writer_.on_room();
  }
}

void Link::acknowledge() {
  if (received_ - reported_ < kBytesPerAcknowledgment) {
    return;
  }
  const Message message{make_header(ServiceId::Transport, ControlKind::Acknowledgment, received_)};
  const bool is_urgent = state_ == State::OnRing || received_ / kBytesPerUrgentAcknowledgment !=
                                                        reported_ / kBytesPerUrgentAcknowledgment;
  reported_ = received_;
  had_burst_ = true;
  is_urgent ? socket_writer_.send(message) : socket_writer_.send_later(message);
}

bool Link::receive_from_ring() {
  if (state_ != State::OnRing || !ring_->has_data()) {
    return false;
  }
  ring_was_used_ = true;
  ring_parser_.commit(ring_->read_some(ring_parser_.space()));
  if (ring_->writer_needs_waking()) {
    writer_.wake_peer();
  }
  while (state_ == State::OnRing) {
    auto message = ring_parser_.next();
    if (!message) {
      break;
    }
    ++delivered_;
    owner_.on_link_message(peer_, std::move(*message));
  }
  return true;
}

void Link::offer_ring() {
  ring_ = connection_->terms().is_nearby ? Ring::create() : nullptr;
  socket_writer_.send(control_message(ControlKind::RingOffer,
                                      ring_ ? std::optional(ring_->address()) : std::nullopt));
  if (!ring_) {
    open();
  }
}

void Link::choose_carrier(Message message) {
  if (!is_control(message, offers_ring_ ? ControlKind::RingAnswer : ControlKind::RingOffer)) {
    Reader::fail("it comes before the link is open");
  }
  if (offers_ring_) {
    ring_->withdraw_address();
    if (!unpack<bool>(std::move(message.body))) {
      ring_.reset();
    }
  } else if (const auto address = unpack<std::optional<Ring::Address>>(std::move(message.body))) {
    const bool is_nearby = connection_->terms().is_nearby;
    ring_ = is_nearby ? Ring::open(*address) : nullptr;
    if (is_nearby && !ring_) {
      owner_.on_ring_failed(peer_);
    }
    socket_writer_.send(control_message(ControlKind::RingAnswer, ring_ != nullptr));
  }
  open();
}

void Link::open() {
  if (ring_) {
    state_ = State::OnRing;
    watch_ring(true);
  } else {
    state_ = State::OnSocket;
    poller_.count_busy_sockets(1);
  }
  writer_.open(ring_.get());
  owner_.on_link_open(*this);
}

}  // namespace tensorcall::detail
