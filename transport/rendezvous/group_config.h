#pragma once

#include <string>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/rendezvous/addressing.h>
#include <tensorcall/transport/rendezvous/store_location.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall::detail {

inline constexpr size_t kLongestWorkerName = 127;

/// What errors call a member of a group for collectives alone, which has no name of its own.
inline std::string name_of_rank(int rank) {
  return "rank" + std::to_string(rank);
}

/// Which group a worker is to join, and as whom.
struct GroupConfig {
  static constexpr int kAnyRank = -1;

  std::string name;
  /// In a dynamic group, it may be `kAnyRank`.
  int rank = 0;
  /// Only a fixed group has a world size.
  int world_size = 1;
  StoreLocation store = {};
  Duration timeout = {};
  std::string token = {};
  bool allow_unauthenticated = false;
  Addressing addressing = {};
  bool dynamic = false;
  /// See `GroupStore::reserve`. A group for collectives alone reserves nothing.
  bool reserves_store = false;
  /// See `Limits::max_unauthenticated_connections`.
  size_t most_strangers = Limits().max_unauthenticated_connections;
  /// A dynamic group's store records this, so that it can refuse a newcomer which disagrees.
  bool encrypt = true;

  /// With no token only this user can sign, unless the job has opted out of authentication.
  Signer signer() const {
    return Signer(token.empty() && !allow_unauthenticated ? user_token() : token);
  }
};

}  // namespace tensorcall::detail
