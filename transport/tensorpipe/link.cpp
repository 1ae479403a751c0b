#include <cerrno>
#include <sys/socket.h>
#include <system_error>

#include <tensorcall/transport/tensorpipe/link.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

Link::Link(Owner& owner, Poller& poller, const Credentials& credentials, std::optional<Rank> peer)
    : owner_(owner), poller_(poller), handshake_(credentials, peer) {}

void Link::start(Descriptor socket) {
  socket_ = std::move(socket);
  poller_.watch(socket_, *this);
  if (peer()) {
    std::unique_lock lock(mutex_);
    append_frame(queued_, handshake_.hello());
    // Writing before the connection is made could swallow the reason that it failed.
    output_ = Output::Full;
    poller_.watch_writes(socket_, *this, true);
  }
}

void Link::send(const Message& message) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    return;
  }
  append_frame(open_ ? queued_ : held_, message);
  flush(lock);
}

void Link::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  if (socket_) {
    poller_.forget(socket_);
    // A sender may still be using the descriptor, so only the destructor gives up its number.
    ::shutdown(socket_.get(), SHUT_RDWR);
  }
}

void Link::on_ready(bool readable, bool writable) {
  try {
    if (readable && !closed_) {
      receive();
    }
  } catch (const std::exception& error) {
    owner_.on_link_failed(*this, error.what());
  }
  if (writable && !closed_) {
    std::unique_lock lock(mutex_);
    if (output_ == Output::Full) {
      output_ = Output::Idle;
      poller_.watch_writes(socket_, *this, false);
      flush(lock);
    }
  }
}

void Link::drain() {
  try {
    while (!closed_ && receive()) {
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its end was expected.
  }
}

bool Link::receive() {
  const std::span<char> space = parser_.space();
  const ssize_t size = ::recv(socket_.get(), space.data(), space.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
    return false;
  }
  if (size <= 0) {
    throw PeerLostError(size == 0 ? "it closed the connection"
                                  : std::generic_category().message(errno));
  }
  parser_.commit(static_cast<size_t>(size));
  while (!closed_) {
    const bool trusted = handshake_.done();
    auto message = parser_.next(trusted ? kMaxFrameBodyBytes : Handshake::kMaxBodyBytes);
    if (!message) {
      break;
    }
    if (const auto from = peer(); trusted && from) {
      owner_.on_link_message(*from, std::move(*message));
    } else {
      continue_handshake(std::move(*message));
    }
  }
  return true;
}

void Link::continue_handshake(Message message) {
  try {
    if (const auto answer = handshake_.receive(std::move(message))) {
      send_during_handshake(*answer);
    }
  } catch (const ProtocolError& error) {
    if (!peer()) {
      send_during_handshake(Handshake::refusal(error.what()));
    }
    throw;
  }
  if (handshake_.done()) {
    std::unique_lock lock(mutex_);
    open_ = true;
    queued_ += std::exchange(held_, {});
    flush(lock);
    lock.unlock();
    owner_.on_link_open(*this);
  }
}

void Link::send_during_handshake(const Message& message) {
  std::unique_lock lock(mutex_);
  append_frame(queued_, message);
  flush(lock);
}

void Link::flush(std::unique_lock<std::mutex>& lock) {
  while (output_ == Output::Idle && !closed_ && !(writing_.empty() && queued_.empty())) {
    if (writing_.empty()) {
      writing_.swap(queued_);
    }
    output_ = Output::Writing;
    lock.unlock();
    const bool has_room = write_some();
    lock.lock();
    output_ = has_room ? Output::Idle : Output::Full;
    if (!has_room) {
      poller_.watch_writes(socket_, *this, true);
    }
  }
}

bool Link::write_some() {
  const ssize_t size =
      ::send(socket_.get(), writing_.data() + written_, writing_.size() - written_, MSG_NOSIGNAL);
  if (size < 0) {
    if (errno != EAGAIN && errno != EINTR) {
      // The reading side reports the failure, after what the peer still managed to send.
      ::shutdown(socket_.get(), SHUT_RDWR);
    }
    return false;
  }
  written_ += static_cast<size_t>(size);
  if (written_ == writing_.size()) {
    written_ = 0;
    writing_.clear();
    if (writing_.capacity() > 4 * kMaxFrameBodyBytes) {
      writing_.shrink_to_fit();
    }
  }
  return true;
}

}  // namespace tensorcall::detail
