#pragma once

#include <map>
#include <string>
#include <vector>

#include <tensorcall/transport/rendezvous/group_store.h>

namespace tensorcall::detail {

/// The record of a dynamic group's member. A worker that joins again gets a new one.
struct Listing {
  Rank id = 0;
  /// The rank that users see, which unlike the id may stay the same when a worker rejoins.
  int rank = 0;
  Contact contact = {};
  /// The nonce tells apart two workers that ask for one id.
  std::string nonce = {};
};

/// Where a dynamic group's members are found: a roster in the store, to which a newcomer adds
/// itself with the next id, and from which it takes those that it finds gone. Only newcomers read
/// it, so members do not depend on the store, and those of an earlier run are simply dead ones.
///
/// One thread at a time may use it.
class Directory {
 public:
  /// Returns once this worker listens, and is listed.
  explicit Directory(GroupConfig config);

  const GroupConfig& config() const { return store_.config(); }
  Deadline deadline() const { return store_.deadline(); }
  const std::string& job() const { return job_; }
  const Listing& self() const { return self_; }
  /// Returns the members that were listed before this one, unless they are known to be gone.
  std::vector<Listing> earlier_members() const;
  WorkerSockets take_sockets() { return std::move(sockets_); }

  /// Takes these members off the roster, and closes the store unless this worker serves it.
  void finish_joining(const std::vector<Rank>& gone);

  /// Records a member that has introduced itself. A store served here lists it too, in case it
  /// signed up at an earlier store.
  void add(const Listing& listing);
  /// Keeps no more of a member that is gone than its successors need.
  void remove(Rank id);
  /// Serves the store if nobody does. Returns whether that may still become necessary.
  bool take_over_if_vacant();
  /// Frees the store's port, for good.
  void close();

 private:
  struct Roster;

  bool may_take_over() const { return !serves_ && is_on_stores_host_; }
  bool try_to_sign_up();
  void open_store();
  bool try_to_serve();
  void sign_up(Roster& roster, std::optional<int> earlier_rank);
  std::string choose_local_address() const;
  void check_reach() const;

  GroupStore store_;
  bool is_on_stores_host_;
  bool serves_ = false;
  std::string job_;
  WorkerSockets sockets_;
  Listing self_;
  std::map<Rank, Listing> listings_;
  // These are what is left of the members that have gone.
  std::map<std::string, int> past_ranks_;
  Rank earlier_members_gone_ = 0;
  Rank unused_id_ = 0;
  int unused_rank_ = 0;
};

}  // namespace tensorcall::detail
