#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>
#include <tensorcall/wire/message.h>

// NOLINTBEGIN(readability-identifier-naming)
struct bio_st;
struct ssl_st;
// NOLINTEND(readability-identifier-naming)

namespace tensorcall::detail {

/// The other side of a handshake does not have the token.
class WrongToken : public ProtocolError {
 public:
  WrongToken() : ProtocolError("the two workers have different tokens") {}
};

/// One side of a TLS 1.3 session, which takes and returns bytes and knows no socket. The token's
/// key stands in for certificates, and a fresh key exchange keeps a recording secret even from
/// somebody who learns the token later.
///
/// A method consumes what it reads from the front of `input`, and appends what is to be sent to
/// `output`. A failure is a ProtocolError, and ends the session.
///
/// Any thread may call any method. `mutex_` guards the session.
class Tls {
 public:
  enum class Role : uint8_t { Client, Server };

  Tls(const Signer& signer, Role role);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls();

  /// Returns whether the handshake is over. After a failure, `output` tells the other side of it.
  bool shake_hands(std::string_view& input, Bytes& output);
  /// For a server that hears from its client only once: answers the client's first message with all
  /// that the client needs to finish the handshake, and then `text`.
  Bytes answer_with(std::string_view client_hello, std::string_view text);

  void encrypt(std::string_view text, Bytes& output);
  /// Returns how much of `room` it has filled, and takes no record beyond those that fill it.
  size_t decrypt(std::string_view& input, std::span<char> room);
  /// Whether `decrypt` would return more with no further input. Only its caller may ask.
  bool has_decrypted_bytes() const { return has_decrypted_bytes_; }

  /// Whether `decrypt` has taken the start of a record, and waits for the rest.
  bool is_inside_record() const { return is_inside_record_; }
  /// Whether the other side's first message was made with the token.
  bool has_seen_key();

  /// Returns the most bytes that `encrypt` can make of this many.
  static constexpr size_t encrypted_size(size_t size) { return size + size / 512 + 256; }

 private:
  /// OpenSSL's callbacks.
  struct Glue;

  [[noreturn]] void fail();

  const std::string key_;
  std::mutex mutex_;
  ssl_st* ssl_ = nullptr;
  /// These are set for the length of one call into OpenSSL.
  std::string_view* input_ = nullptr;
  Bytes* output_ = nullptr;
  /// OpenSSL has asked for input that has not come. Its own way to tell that from a failure reads a
  /// thread's queue of errors, in which the program may have left some.
  bool is_starved_ = false;
  bool has_decrypted_bytes_ = false;
  bool is_inside_record_ = false;
  uint64_t records_under_key_ = 0;
};

}  // namespace tensorcall::detail
