#pragma once

#include <string>
#include <vector>

#include <tensorcall/transport/rendezvous/group_store.h>

namespace tensorcall::detail {

/// A fixed group's member. Every version must be able to read this, in order to refuse another.
struct Member {
  std::string name;
  Rank rank = 0;
  int world_size = 0;
  std::string network_identity = {};
  /// The address that the store's host has for this member. It is empty for a file.
  std::string store_address = {};
  std::string nonce = {};
  uint32_t version = kWireVersion;
};

/// Throws a UsageError if two members share a rank or a name, or disagree on the world size or the
/// protocol version.
void check_no_conflict(const std::vector<Member>& members);

/// The meeting of a fixed group at its store, used by one thread.
///
/// The store may hold keys of an earlier run. So rank 0 names a fresh job, the others sign up under
/// that name with a nonce each, and they believe only a list of members with their nonce.
class Rendezvous {
 public:
  /// Returns once all ranks have joined and agree on the group.
  explicit Rendezvous(GroupConfig group);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  /// If rank 0 serves the store, this waits until all ranks have left and the store has closed.
  ~Rendezvous();

  const GroupConfig& config() const { return store_.config(); }
  const std::string& job() const { return job_; }
  /// The members are ordered by rank.
  const std::vector<Member>& members() const { return members_; }
  /// Returns the address to listen on, which is loopback unless the group reaches beyond it.
  const std::string& local_address() const { return local_address_; }

  const StorePtr& store() const { return store_.client(); }
  /// See `GroupStore::reserve`.
  Descriptor take_reservation() { return std::move(reservation_); }

  /// Returns every rank's value, by rank. All ranks must make the same calls. Rank 0 collects the
  /// values into one record, so each of the others writes once and reads once.
  std::vector<Bytes> all_gather(const Bytes& mine);
  /// Runs a step of start-up. What it throws also ends the others' next `all_gather`.
  template <class Step>
  auto together(Step step) try {
    return step();
  } catch (...) {
    report_failure();
    throw;
  }

 private:
  void join_as_leader(const Member& self);
  void join_as_follower(const Member& self);
  bool follow_current_job(const Member& self);
  /// Returns the round's contributions once all are there, or one that has failed.
  Bytes collect(const std::string& round);
  void report_failure() noexcept;
  std::string next_round();
  void leave() noexcept;
  void check_members();
  std::string choose_local_address() const;

  GroupStore store_;
  Descriptor reservation_;
  std::string job_;
  std::vector<Member> members_;
  std::string local_address_;
  int rounds_ = 0;
};

}  // namespace tensorcall::detail
