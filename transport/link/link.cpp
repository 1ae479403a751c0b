#include <algorithm>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/link.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

// An acknowledgment is due after the first of these. It waits for a message to go with, until the
// second has gathered.
constexpr uint64_t kBytesPerAcknowledgment = uint64_t{16} << 10U;
constexpr uint64_t kBytesPerUrgentAcknowledgment = uint64_t{1} << 20U;
constexpr size_t kBytesOfFewMessages = 512;

}  // namespace

Link::Link(Owner& owner, Poller& poller, Rank self, Rank peer)
    : owner_(owner),
      poller_(poller),
      peer_(peer),
      offers_ring_(self < peer),
      socket_writer_([this](const Descriptor& socket, bool wanted) {
        poller_.watch_writes(socket, *this, wanted);
      }) {}

bool Link::send(const Message& message) {
  if (!message.can_wait || !writer_.is_on_socket()) {
    return writer_.send(message);
  }
  socket_writer_.send_later(message);
  has_waiting_messages_ = true;
  if (!poller_.flush_soon()) {
    flush();
  }
  return false;
}

void Link::flush() {
  if (has_waiting_messages_ && has_waiting_messages_.exchange(false)) {
    socket_writer_.flush();
  }
}

bool Link::send_bulk(Message& message) {
  // Bulk is held until it is acknowledged, which can take a tick. A call that has lent memory which
  // its tensor does not own could not time out before then.
  const auto can_be_held = [](const Blob& blob) {
    return owns_its_memory(blob.storage) || blob.size == kIntactFlagBytes;
  };
  return writer_.is_on_socket() && std::ranges::all_of(message.blobs, can_be_held) &&
         socket_writer_.send_bulk(message);
}

void Link::attach(std::shared_ptr<Connection> connection) {
  detach();
  connection_ = std::move(connection);
  poller_.watch(connection_->socket(), *this);
  socket_writer_.attach(*connection_, received_ + (incoming_ ? incoming_->stream_bytes() : 0));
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
  socket_parser_ = {};  // The peer sends a frame that was cut off again. Bulk goes on where it was.
}

void Link::close() {
  if (std::exchange(state_, State::Closed) == State::OnSocket) {
    poller_.count_busy_sockets(-1);
  }
  watch_ring(false);
  detach();
  incoming_.reset();
}

void Link::on_ready(bool readable, bool writable) {
  try {
    // The rest of one message's bulk is worth another read, but then other links have their turn.
    const uint64_t before = received_;
    // No event announces the bytes that a connection has taken from its socket.
    for (bool is_due = readable; is_due && connection_;) {
      is_due = receive_from_socket() && connection_ &&
               (connection_->has_input() || (incoming_ && received_ == before));
    }
  } catch (const ConnectionBroken&) {
    if (socket_writer_.has_lost_memory()) {
      owner_.on_link_failed(peer_, "the memory of a tensor was freed while it was being sent");
      return;
    }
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

int Link::poll_ring(Poller::Helping helping) try {
  ring_->ask_for_waking(false);
  delivered_ = 0;
  const size_t most_bytes = helping == Poller::Helping::Few ? kBytesOfFewMessages : SIZE_MAX;
  if (receive_from_ring(most_bytes) && delivered_ == 0) {
    receive_from_ring();
  }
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
  for (const bool is_ring : {false, true}) {
    try {
      while (is_ring ? receive_from_ring() : receive_from_socket()) {
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its end was expected.
    }
  }
}

bool Link::receive_from_socket() {
  if (!connection_) {
    return false;
  }
  const bool is_bulk = is_inside_bulk();
  const size_t size = connection_->read(is_bulk ? incoming_->room() : socket_parser_.space());
  if (is_bulk && size != 0) {
    owner_.on_link_bulk(peer_);
  }
  is_bulk ? incoming_->commit(size) : socket_parser_.commit(size);
  while (take_from_parser()) {
  }
  acknowledge();
  return size != 0;
}

bool Link::take_from_parser() {
  if (!is_inside_bulk()) {
    auto message = socket_parser_.next();
    if (message) {
      on_socket_frame(std::move(*message));
    }
    return message.has_value();
  }
  if (!incoming_->is_whole()) {
    const size_t size = socket_parser_.take(incoming_->room());
    incoming_->commit(size);
    return size != 0;
  }
  received_ += incoming_->stream_bytes();
  Message message = std::move(*incoming_).take();
  incoming_.reset();
  acknowledge();  // So the peer has let go of a call's tensors by the time that it has the reply.
  owner_.on_link_message(peer_, std::move(message));
  return true;
}

void Link::on_socket_frame(Message message) {
  if (!std::exchange(is_resumed_, true)) {
    if (!is_control(message, ControlKind::Resume)) {
      Reader::fail("it comes before the link has resumed");
    }
    socket_writer_.resume(message.header.id);
    return;
  }
  const size_t frame_bytes = kFramePrefixBytes + message.body.size();
  if (state_ == State::OnSocket && is_control(message, ControlKind::Bulk)) {
    incoming_.emplace(owner_.make_room_for(unpack<Manifest>(std::move(message.body))), frame_bytes);
    return;
  }
  received_ += frame_bytes;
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

bool Link::receive_from_ring(size_t most_bytes) {
  if (state_ != State::OnRing || !ring_->has_data()) {
    return false;
  }
  ring_was_used_ = true;
  const std::span<char> space = ring_parser_.space();
  ring_parser_.commit(ring_->read_some(space.first(std::min(space.size(), most_bytes))));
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
