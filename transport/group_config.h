#pragma once

#include <string>

#include <tensorcall/transport/addressing.h>
#include <tensorcall/transport/store_location.h>
#include <tensorcall/transport/time.h>

namespace tensorcall::detail {

/// Which group a worker is to join, and as whom.
struct GroupConfig {
  static constexpr int kAnyRank = -1;

  std::string name;
  /// In a dynamic group, it may be `kAnyRank`.
  int rank = 0;
  /// Of a fixed group.
  int world_size = 1;
  StoreLocation store = {};
  Duration timeout = {};
  std::string token = {};
  bool allow_unauthenticated = false;
  Addressing addressing = {};
  bool dynamic = false;
  /// Unlike a group for collectives alone.
  bool is_of_agents = false;
};

}  // namespace tensorcall::detail
