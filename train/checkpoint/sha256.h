#pragma once

#include <array>
#include <memory>
#include <span>
#include <stdexcept>

#include <openssl/evp.h>

#include <tensorcall/base/openssl_lock.h>

namespace tensorcall::detail {

class Sha256 {
 public:
  using Digest = std::array<char, 32>;

  Sha256() {
    const auto lock = lock_for_openssl();
    check(state_ && EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) == 1);
  }

  static Digest of(std::span<const char> bytes) {
    Sha256 hash;
    hash.add(bytes);
    return hash.finish();
  }

  void add(std::span<const char> bytes) {
    check(EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()) == 1);
  }

  Digest finish() {
    Digest digest{};
    auto* const bytes = reinterpret_cast<unsigned char*>(digest.data());
    check(EVP_DigestFinal_ex(state_.get(), bytes, nullptr) == 1);
    return digest;
  }

 private:
  static void check(bool succeeded) {
    if (!succeeded) {
      throw std::runtime_error("OpenSSL cannot compute SHA-256");
    }
  }

  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state_{EVP_MD_CTX_new(), &EVP_MD_CTX_free};
};

}  // namespace tensorcall::detail
