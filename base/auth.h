#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

namespace tensorcall::detail {

/// Returns 16 bytes that nobody can guess, as hexadecimal text.
std::string random_nonce();

/// Shows that a statement comes from a holder of the job's token, without revealing the token.
/// With no token, anybody can sign.
class Signer {
 public:
  static constexpr size_t kSignatureBytes = 32;

  explicit Signer(std::string token) : token_(std::move(token)) {}

  std::string sign(std::string_view statement) const;
  bool verify(std::string_view statement, std::string_view signature) const;

 private:
  std::string token_;
};

}  // namespace tensorcall::detail
