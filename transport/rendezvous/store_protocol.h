#pragma once

#include <cstdint>

#include <tensorcall/transport/connection/handshake.h>

// What a StoreClient says to a StoreServer. A request is a frame whose kind is the operation and
// whose body is a StoreRequest. Its reply has the same id, and an optional string for a body.

namespace tensorcall::detail {

enum class StoreOperation : uint8_t {
  Set,
  Append,
  /// The reply has an empty string if the key exists.
  Check,
  /// The reply comes once the key exists, unless the client asks something else before that.
  Get,
  Add,
  CompareSet,
  Delete,
  Count
};

struct StoreRequest {
  std::string key = {};
  Bytes value = {};
  Bytes expected = {};
};

inline constexpr size_t kMostStoreBytes = size_t{1} << 30U;
inline constexpr Rank kStoreServerRank = 0;

/// The store is always encrypted, since its clients have yet to learn each other's settings.
inline Credentials store_credentials(const Signer& signer, bool is_server) {
  return {"store", is_server ? kStoreServerRank : kStoreServerRank + 1, 2, signer};
}

}  // namespace tensorcall::detail
