#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent/runtime/stats.h>
#include <tensorcall/base/auth.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/wire/pack.h>

// How a worker is asked for its status. The asker names a snapshot by a fresh nonce, and fetches it
// a page at a time, one datagram each way. No answer is longer than its question.
//
// Over UDP both are signed with the token, and the snapshot is encrypted: the first question opens
// a TLS session, and the pages are the server's side of it. Over a local socket the system vouches
// for the user.

namespace tensorcall::detail {

inline constexpr uint32_t kStatusVersion = 2;
/// It fits any path's packets. A question is padded to this.
inline constexpr size_t kStatusDatagramBytes = 1200;
inline constexpr size_t kStatusPageBytes = 1024;

inline constexpr size_t kLongestStatusNonce = 32;

struct StatusQuestion {
  std::string nonce;
  uint64_t offset = 0;
  /// This is empty over a local socket.
  Bytes client_hello = {};
};

enum class StatusVerdict : uint8_t { Page, Forgotten, OtherToken, OtherVersion };

struct StatusAnswer {
  StatusVerdict verdict = StatusVerdict::Page;
  /// The nonce is empty if the asker is refused.
  std::string nonce = {};
  uint64_t offset = 0;
  uint64_t total = 0;
  Bytes page = {};
};

enum class StatusDirection : uint8_t { Question, Answer };

struct StatusEnvelope {
  uint32_t version = 0;
  StatusDirection direction = StatusDirection::Question;
  Bytes content = {};
  Bytes signature = {};

  bool is_signed_by(const Signer& signer) const;
};

Bytes make_status_envelope(StatusDirection direction, Bytes content, const Signer* signer);
/// Throws a ProtocolError for any other datagram.
StatusEnvelope open_status_envelope(const Bytes& datagram, StatusDirection direction);

/// A member, as the one that reports knows it.
struct StatusMember {
  Rank id = 0;
  WorkerInfo worker = {};
  /// The port is 0 if the member serves no status.
  Endpoint endpoint = {};
  /// This is empty unless the member is lost or has left.
  std::string loss = {};
  bool has_left = false;
};

enum class WorkerPhase : uint8_t { Serving, AwaitingOthers, Stopping };

struct StatusReport {
  std::string job;
  /// This is where the group met, and is empty if the user brought a process group.
  std::string place;
  bool dynamic = false;
  Rank id = 0;
  std::string host = {};
  int64_t process = 0;
  WorkerPhase phase = WorkerPhase::Serving;
  Stats stats = {};
  std::vector<StatusMember> members = {};
};

/// The workers of a group that meets at a file list themselves there, under this key.
inline constexpr const char* kStatusKey = "tensorcall/1/status";
struct StatusListing {
  /// Any one that answers names the others, so only the latest to have started are kept.
  static constexpr size_t kMostEndpoints = 64;

  std::string job = {};
  std::vector<Endpoint> endpoints = {};  // The latest first.
};

}  // namespace tensorcall::detail
