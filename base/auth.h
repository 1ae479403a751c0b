#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tensorcall::detail {

/// Returns 16 bytes that nobody can guess, as hexadecimal text.
std::string random_nonce();

/// Returns the token of a job that was given none. Only this user's processes on this host can read
/// it, from a file that the first of them makes. Throws a UsageError if there is no place for that.
std::string user_token();

/// Holds the key that a job's token gives, and shows that a statement comes from a holder of it.
/// With an empty token, anybody can sign.
class Signer {
 public:
  static constexpr size_t kSignatureBytes = 32;
  /// A token of fewer characters is stretched, so that each guess at it is costly. That takes about
  /// a tenth of a second, once in a process.
  static constexpr size_t kLongTokenBytes = 32;

  explicit Signer(const std::string& token);

  std::string sign(std::string_view statement) const;
  bool verify(std::string_view statement, std::string_view signature) const;
  /// The key that TLS is to use. No signature gives it away.
  const std::string& tls_key() const { return tls_key_; }

 private:
  std::string signing_key_;
  std::string tls_key_;
};

}  // namespace tensorcall::detail
