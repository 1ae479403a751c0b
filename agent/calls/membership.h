#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/transport/peer_table.h>

namespace tensorcall::detail {

/// Throws a UsageError unless the text can be a worker's name.
void check_worker_name(const std::string& name);

/// Who is in the group, and who has been. A worker only ever moves down the list of standings.
///
/// Any thread may read it. Only the one that receives changes it. `mutex_` guards the two indexes,
/// which never change once a fixed group has started.
class Membership {
 public:
  enum class Standing : uint8_t {
    Unknown,
    /// Still joining a dynamic group. Users cannot see it yet.
    Introduced,
    Present,
    /// Finishing its work, and taking no more.
    Leaving,
    Lost
  };

  Membership(Rank self, WorkerInfo info, bool dynamic);

  bool dynamic() const { return dynamic_; }
  Rank own_rank() const { return own_rank_; }
  const WorkerInfo& self() const { return info(own_rank_); }

  Standing standing(int64_t rank) const;
  bool contains(int64_t rank) const { return standing(rank) != Standing::Unknown; }
  /// Throws a ProtocolError if a rank that came in a message is unknown.
  void check_known(int64_t rank) const;
  bool is_lost(Rank peer) const { return standing(peer) == Standing::Lost; }
  bool takes_calls(Rank peer) const { return standing(peer) < Standing::Leaving; }
  /// "worker1 was lost: ...", for a peer that takes no calls.
  const std::string& describe_loss(Rank peer) const { return entries_.find(peer)->loss; }
  /// Returns the failure of work that needs such a peer.
  Failure failure_from_loss(Rank peer) const { return {ErrorKind::PeerLost, describe_loss(peer)}; }
  /// Returns whether such a peer said that it would go.
  bool has_left(Rank peer) const { return entries_.find(peer)->has_left; }
  /// Returns where a member is asked for its status. The port is 0 if there is none.
  const Endpoint& status_endpoint(Rank peer) const { return entries_.find(peer)->status; }

  const WorkerInfo& info(Rank rank) const;
  const std::string& name(Rank rank) const { return info(rank).name; }
  /// The latest worker of that name or rank. Throws a UsageError if there has been none.
  Rank find(const Target& target) const;
  /// Like `find`, but returns nothing in place of the error, and ignores the rank beside a name.
  std::optional<Rank> look_up(const Target& target) const;
  /// Returns the workers of these standings, this one included, in the order of users' ranks.
  std::vector<Rank> list(Standing first, Standing last) const;
  /// Returns the workers that users see: all of a fixed group, or those present in a dynamic one.
  std::vector<Rank> visible() const;

  void introduce(Rank rank, WorkerInfo info, Endpoint status = {});
  /// Lets users see one that was introduced, in the place of any earlier one of its name or rank.
  void admit(Rank rank);
  void mark_leaving(Rank peer);
  void mark_lost(Rank peer, const std::string& cause);

 private:
  // Nothing changes once the standing shows that it is there.
  struct Entry {
    WorkerInfo info;
    Endpoint status;
    std::string loss;
    bool has_left = false;
    std::atomic<Standing> standing = Standing::Unknown;
  };

  const Rank own_rank_;
  const bool dynamic_;
  PeerTable<Entry> entries_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, Rank> by_name_;
  std::unordered_map<int64_t, Rank> by_rank_;
};

}  // namespace tensorcall::detail
