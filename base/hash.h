#pragma once

#include <cstdint>
#include <string_view>

namespace tensorcall::detail {

/// FNV-1a. Its values cross the wire, so they must not depend on the compiler as std::hash's do.
constexpr uint64_t stable_hash(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) {
    hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  }
  return hash;
}

}  // namespace tensorcall::detail
