#include <algorithm>
#include <array>
#include <cerrno>
#include <numeric>
#include <sys/socket.h>
#include <system_error>

#include <tensorcall/transport/connection/connection.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kSmallestBuffer = size_t{4} << 10U;
// This much makes a system call worth its cost, and still lies in a core's own cache.
constexpr size_t kLargestBuffer = size_t{256} << 10U;
// The peer decrypts one piece while the next is encrypted here. It idles during the first, and this
// side during the last, so what is to be sent goes in this many.
constexpr size_t kEncryptedPieces = 8;
constexpr size_t kSmallestPiece = size_t{64} << 10U;
constexpr size_t kMostPartsInWrite = 64;

/// Returns how many bytes a socket has moved.
size_t bytes_moved(ssize_t result) {
  if (result < 0 && errno == EFAULT) {  // Another connection would meet the same.
    throw std::system_error(errno, std::generic_category(), "cannot send a tensor's memory");
  }
  if (result < 0 && errno != EAGAIN && errno != EINTR) {
    throw ConnectionBroken(std::generic_category().message(errno));
  }
  return static_cast<size_t>(std::max<ssize_t>(result, 0));
}

}  // namespace

bool Connection::shake_hands(Handshake& handshake) {
  bool is_done = false;
  do {
    try {
      is_done = handshake.advance(input_, output_);
    } catch (const ProtocolError&) {
      // Whether the other side hears of it or not, the refusal is the cause.
      ::send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
      throw;
    }
    if (!flush()) {
      throw ConnectionBroken("a fresh socket has no room for the handshake");
    }
  } while (!is_done && fill());
  if (is_done) {
    terms_ = handshake.terms();
    tls_ = handshake.take_tls();
  }
  return is_done;
}

size_t Connection::read(std::span<char> room) {
  const size_t size = tls_ ? read_encrypted(room) : read_plain(room);
  has_heard_ |= size != 0;
  if (has_heard_ && !(tls_ && tls_->is_inside_record())) {
    deadline_ = kNoDeadline;
  } else if (size != 0 || deadline_ == kNoDeadline) {
    deadline_ = deadline_after(patience_);
  } else if (Clock::now() >= deadline_) {
    throw ConnectionBroken("bytes that are due do not come");
  }
  return size;
}

size_t Connection::read_encrypted(std::span<char> room) try {
  size_t size = has_input() ? tls_->decrypt(input_, room) : 0;
  while (size == 0 && !room.empty() && fill()) {
    size = tls_->decrypt(input_, room);
  }
  return size;
} catch (const ProtocolError& error) {
  throw ConnectionBroken(error.what());
}

size_t Connection::read_plain(std::span<char> room) {
  if (input_.empty() && room.size() >= kSmallestBuffer) {
    return receive(room);
  }
  if (input_.empty()) {
    fill();
  }
  const size_t size = input_.copy(room.data(), room.size());
  input_.remove_prefix(size);
  return size;
}

bool Connection::fill() {
  // Plain bytes need no large buffer, since large reads go straight to their place.
  if (buffer_.empty() || (tls_ && buffer_was_filled_ && buffer_.size() < kLargestBuffer)) {
    buffer_.resize(std::max(kSmallestBuffer, 4 * buffer_.size()));
  }
  input_ = {buffer_.data(), receive(buffer_)};
  buffer_was_filled_ = input_.size() == buffer_.size();
  return !input_.empty();
}

size_t Connection::receive(std::span<char> room) const {
  const ssize_t size = ::recv(socket_.get(), room.data(), room.size(), 0);
  if (size == 0) {
    throw ConnectionBroken("it closed the connection");
  }
  return bytes_moved(size);
}

size_t Connection::write(std::span<const std::string_view> parts) try {
  if (!tls_) {
    return send(parts);
  }
  if (!flush()) {
    return 0;
  }
  const size_t total =
      std::transform_reduce(parts.begin(), parts.end(), size_t{0}, std::plus(), std::ranges::size);
  const size_t piece = std::clamp(total / kEncryptedPieces, kSmallestPiece, kLargestBuffer);
  size_t taken = 0;
  for (const std::string_view whole : parts) {
    // A part that is a little too long is not cut, or its end would need a write of its own.
    const bool fits = taken + whole.size() <= piece + kSmallestBuffer;
    const std::string_view part = fits ? whole : whole.substr(0, piece - taken);
    tls_->encrypt(part, output_);
    taken += part.size();
    if (taken >= piece) {
      break;
    }
  }
  flush();
  return taken;
} catch (const ProtocolError& error) {
  throw ConnectionBroken(error.what());
}

bool Connection::flush() {
  if (!output_.empty()) {
    const std::string_view rest = std::string_view(output_).substr(flushed_);
    flushed_ += send({&rest, 1});
  }
  if (flushed_ == output_.size()) {
    output_.clear();
    flushed_ = 0;
  }
  return output_.empty();
}

size_t Connection::send(std::span<const std::string_view> parts) const {
  if (parts.size() == 1) {
    return bytes_moved(::send(socket_.get(), parts[0].data(), parts[0].size(), MSG_NOSIGNAL));
  }
  std::array<iovec, kMostPartsInWrite> vectors{};
  msghdr message{};
  message.msg_iov = vectors.data();
  for (const std::string_view part : parts.first(std::min(parts.size(), vectors.size()))) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
    vectors[message.msg_iovlen++] = {const_cast<char*>(part.data()), part.size()};
  }
  return bytes_moved(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
}

void Connection::shut_down() const {
  ::shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace tensorcall::detail
