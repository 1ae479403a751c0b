#include <array>

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/text.h>

namespace tensorcall::detail {

// OpenSSL takes locks of its own, which a child would inherit from a thread that it does not have.

std::string random_nonce() {
  std::array<unsigned char, 16> bytes{};
  if (const auto lock = lock_out_fork(); RAND_bytes(bytes.data(), bytes.size()) != 1) {
    throw Error("OpenSSL has no source of random numbers");
  }
  std::string text;
  for (const unsigned char byte : bytes) {
    text += to_hex(byte);
  }
  return text;
}

std::string Signer::sign(std::string_view statement) const {
  std::string signature(kSignatureBytes, '\0');
  const auto lock = lock_out_fork();
  if (HMAC(EVP_sha256(), token_.data(), static_cast<int>(token_.size()),
           reinterpret_cast<const unsigned char*>(statement.data()), statement.size(),
           reinterpret_cast<unsigned char*>(signature.data()), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return signature;
}

bool Signer::verify(std::string_view statement, std::string_view signature) const {
  return signature.size() == kSignatureBytes &&
         CRYPTO_memcmp(sign(statement).data(), signature.data(), kSignatureBytes) == 0;
}

}  // namespace tensorcall::detail
