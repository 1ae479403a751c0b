#include <cstring>

#include <tensorcall/transport/process_group/secure_exchange.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

constexpr int kDataTag = 0;
// Gloo does not say how much it has received, so encrypted bytes follow their length.
constexpr size_t kCountBytes = sizeof(uint64_t);
constexpr size_t kMostFlightBytes = 4096;

}  // namespace

void SecureExchange::shake_hands() {
  const Rank peer = exchange_.peer();
  Handshake handshake = credentials_.rank < peer
                            ? Handshake(credentials_, Handshake::AsDialer{peer})
                            : Handshake(credentials_, Handshake::AsAcceptor{});
  for (std::string_view input;; input = receive_counted(kMostFlightBytes)) {
    outgoing_.resize(kCountBytes);
    bool is_done = false;
    try {
      is_done = handshake.advance(input, outgoing_);
    } catch (const ProtocolError&) {
      if (credentials_.rank > peer) {
        send_counted();  // The dialer waits to hear why.
      }
      throw;
    }
    if (outgoing_.size() > kCountBytes) {
      send_counted();
    }
    if (is_done) {
      break;
    }
  }
  if (handshake.terms().peer != peer) {
    Reader::fail("the hello names the wrong ranks");
  }
  tls_ = handshake.take_tls();
}

size_t SecureExchange::piece_bytes() const {
  // Encrypted pieces pass through a buffer on each side, which should stay small.
  return size_t{tls_ ? 1U : 8U} << 20U;
}

void SecureExchange::send(std::span<char> data, const Exchange::Owner& owner) {
  if (!tls_) {
    return exchange_.send(data, kDataTag, owner);
  }
  outgoing_.resize(kCountBytes);
  const uint64_t size = data.size();
  tls_->encrypt({reinterpret_cast<const char*>(&size), sizeof size}, outgoing_);
  tls_->encrypt({data.data(), data.size()}, outgoing_);
  send_counted();
}

void SecureExchange::receive(std::span<char> room, const Exchange::Owner& owner) {
  if (!tls_) {
    return exchange_.receive(room, kDataTag, owner);
  }
  // The length is not authenticated, so a piece that was cut short must not pass for a short one.
  std::string_view input = receive_counted(Tls::encrypted_size(room.size()));
  uint64_t size = 0;
  if (tls_->decrypt(input, {reinterpret_cast<char*>(&size), sizeof size}) != sizeof size ||
      size > room.size() || tls_->decrypt(input, room.first(size)) != size || !input.empty()) {
    Reader::fail("a piece has another size than it claims");
  }
}

void SecureExchange::send_counted() {
  const uint64_t size = outgoing_.size() - kCountBytes;
  std::memcpy(outgoing_.data(), &size, kCountBytes);
  exchange_.send(outgoing_, kDataTag, nullptr);
}

std::string_view SecureExchange::receive_counted(size_t most_bytes) {
  incoming_.resize(std::max(incoming_.size(), kCountBytes + most_bytes));
  exchange_.receive(incoming_, kDataTag);
  uint64_t size = 0;
  std::memcpy(&size, incoming_.data(), kCountBytes);
  if (size > most_bytes) {
    Reader::fail("a piece claims " + std::to_string(size) + " bytes");
  }
  return std::string_view(incoming_).substr(kCountBytes, size);
}

}  // namespace tensorcall::detail
