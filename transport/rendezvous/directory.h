#pragma once

#include <map>
#include <string>
#include <vector>

#include <tensorcall/transport/rendezvous/contact.h>
#include <tensorcall/transport/rendezvous/group_store.h>

namespace tensorcall::detail {

/// One life of a dynamic group's member.
struct Listing {
  Rank id = 0;
  /// What its users see.
  int rank = 0;
  Contact contact = {};
  /// Tells apart two workers that ask for one id.
  std::string nonce = {};
  /// Nobody need try to reach it any more.
  bool gone = false;
};

/// Where a dynamic group's members are found: a list in the store, to which a newcomer appends
/// itself with the next id. The first record for an id has it. Only newcomers read the list, so
/// members do not depend on the store, and those of an earlier run are simply dead ones.
///
/// One thread at a time may use it.
class Directory {
 public:
  /// Returns once this worker listens, and is listed.
  explicit Directory(GroupConfig config);

  const GroupConfig& config() const { return place_.config(); }
  Deadline deadline() const { return place_.deadline(); }
  const std::string& job() const { return job_; }
  const Listing& self() const { return self_; }
  /// Those listed before, unless they are known to be gone.
  std::vector<Listing> earlier_members() const;
  Station take_station() { return std::move(station_); }

  /// Spares later newcomers the search for these, and lets go of the store unless it is served
  /// here.
  void finish_joining(const std::vector<Rank>& gone);

  /// A member that has introduced itself. A store served here lists it, in case it signed up at an
  /// earlier one.
  void add(const Listing& listing);
  /// Serves the store if nobody does. Returns whether that may still become necessary.
  bool take_over_if_vacant();
  /// Frees the store's port, for good.
  void close();

 private:
  bool may_take_over() const { return !serves_ && is_on_stores_host_; }
  bool try_to_sign_up();
  void open_store();
  bool try_to_serve();
  void read_listings();
  int choose_rank() const;
  std::string choose_local_address() const;
  void check_reach() const;

  MeetingPlace place_;
  bool is_on_stores_host_;
  bool serves_ = false;
  std::string job_;
  Station station_;
  Listing self_;
  std::map<Rank, Listing> listings_;
};

}  // namespace tensorcall::detail
