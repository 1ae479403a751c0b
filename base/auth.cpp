#include <array>
#include <cerrno>
#include <cstdlib>
#include <fcntl.h>
#include <map>
#include <optional>
#include <sys/stat.h>
#include <unistd.h>

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/openssl_lock.h>
#include <tensorcall/base/system.h>
#include <tensorcall/base/text.h>

namespace tensorcall::detail {
namespace {

// A program may exit while a worker's threads still encrypt, so OpenSSL must not clean up then.
[[maybe_unused]] const int kKeepsOpenSsl = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

std::string hmac_of(const std::string& key, std::string_view text) {
  std::string digest(Signer::kSignatureBytes, '\0');
  const auto lock = lock_for_openssl();
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

std::string stretched(const std::string& token) {
  // Workers need the key before they share anything else, so the salt cannot be the job's own.
  constexpr std::string_view kSalt = "tensorcall token";
  constexpr uint64_t kRounds = uint64_t{1} << 15U;  // With blocks of 8, this takes 32 MiB.
  constexpr uint64_t kMostMemory = uint64_t{64} << 20U;
  const auto lock = lock_for_openssl();
  static auto& known = *new std::map<std::string, std::string>;
  if (!known.contains(token)) {
    std::string key(Signer::kSignatureBytes, '\0');
    if (EVP_PBE_scrypt(token.data(), token.size(),
                       reinterpret_cast<const unsigned char*>(kSalt.data()), kSalt.size(), kRounds,
                       8, 1, kMostMemory, reinterpret_cast<unsigned char*>(key.data()),
                       key.size()) != 1) {
      throw Error("OpenSSL cannot stretch the token with scrypt; use one of 32 characters or more");
    }
    known.emplace(token, std::move(key));
  }
  return known.at(token);
}

/// Returns nothing unless the file is a token that only this user can have written and read.
std::optional<std::string> read_private_token(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  std::string token(Signer::kLongTokenBytes, '\0');
  const bool is_private = file && ::fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) &&
                          status.st_uid == ::geteuid() &&
                          (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  return is_private && ::read(file.get(), token.data(), token.size()) == std::ssize(token)
             ? std::optional(token)
             : std::nullopt;
}

/// Returns whether the path exists afterwards. Of processes that race, the first one's file stays.
bool make_private_token(const std::string& path) {
  const std::string token = random_nonce();
  std::string draft = path + ".XXXXXX";
  const Descriptor file(::mkostemp(draft.data(), O_CLOEXEC));
  if (!file) {
    return false;
  }
  const bool exists = ::write(file.get(), token.data(), token.size()) == std::ssize(token) &&
                      (::link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  ::unlink(draft.c_str());
  return exists;
}

}  // namespace

std::string random_nonce() {
  std::array<unsigned char, 16> bytes{};
  if (const auto lock = lock_for_openssl(); RAND_bytes(bytes.data(), bytes.size()) != 1) {
    throw Error("OpenSSL has no source of random numbers");
  }
  std::string text;
  for (const unsigned char byte : bytes) {
    text += to_hex(byte);
  }
  return text;
}

std::string user_token() {
  constexpr int kMostNames = 100;
  // TMPDIR and HOME will not do, since launchers give one job's workers different ones.
  for (const char* folder : {"/var/tmp", "/tmp", "/dev/shm"}) {
    // Anybody can take a name in these folders, so one that is not this user's is passed over.
    for (int name = 0; name < kMostNames; ++name) {
      const std::string path = std::string(folder) + "/tensorcall-" + std::to_string(::geteuid()) +
                               "-" + std::to_string(name) + ".token";
      if (struct stat status{}; ::lstat(path.c_str(), &status) != 0 && !make_private_token(path)) {
        break;
      }
      if (auto token = read_private_token(path)) {
        return std::move(*token);
      }
    }
  }
  throw UsageError(
      "cannot keep this user's token in /var/tmp, /tmp or /dev/shm: set TENSORCALL_TOKEN to the "
      "same value on all workers");
}

Signer::Signer(const std::string& token) {
  const std::string key =
      token.empty() || token.size() >= kLongTokenBytes ? token : stretched(token);
  signing_key_ = hmac_of(key, "tensorcall signatures");
  tls_key_ = hmac_of(key, "tensorcall tls");
}

std::string Signer::sign(std::string_view statement) const {
  return hmac_of(signing_key_, statement);
}

bool Signer::verify(std::string_view statement, std::string_view signature) const {
  return signature.size() == kSignatureBytes &&
         CRYPTO_memcmp(sign(statement).data(), signature.data(), kSignatureBytes) == 0;
}

}  // namespace tensorcall::detail
