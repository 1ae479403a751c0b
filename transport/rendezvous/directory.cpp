#include <algorithm>

#include <c10/util/Exception.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/transport/rendezvous/directory.h>

namespace tensorcall::detail {
namespace {

constexpr const char* kRosterKey = "tensorcall/1/dynamic/roster";
// A store that went down may have given out ids that its successor has not heard of yet.
constexpr Rank kIdsSkippedByNewStore = 16;

struct DynamicJob {
  std::string id;
  bool encrypt;
};

/// The rank that a name last had lies apart from the roster, which would otherwise grow for ever.
std::string rank_key_of(const std::string& name) {
  return "tensorcall/1/dynamic/rank/" + name;
}

}  // namespace

struct Directory::Roster {
  Rank next_id = 0;
  int unused_rank = 0;
  std::map<Rank, Listing> members = {};

  void add(const Listing& listing) {
    next_id = std::max(next_id, listing.id + 1);
    unused_rank = std::max(unused_rank, listing.rank + 1);
    members.try_emplace(listing.id, listing);
  }
};

Directory::Directory(GroupConfig config)
    : store_(std::move(config)),
      is_on_stores_host_(!store_.config().store.is_persistent() &&
                         is_own_address(store_.server().address)) {
  if (const auto trouble = store_.retry([this] { return try_to_sign_up(); })) {
    store_.time_out(*trouble + "; a group of fixed size takes no newcomer");
  }
}

bool Directory::try_to_sign_up() {
  const StoreLocation& location = config().store;
  if (store_.is_reserved()) {
    throw UsageError("a dynamic worker cannot join the group of fixed size at " +
                     location.to_string() +
                     (location.is_file() ? "; if that has ended, remove the file" : ""));
  }
  if (!store_.client()) {
    open_store();
    return false;  // The next attempt looks for a fixed group's reservation in the store too.
  }
  const auto jobs = store_.read_as<DynamicJob>(GroupStore::kDynamicJobKey);
  if (jobs.empty()) {
    if (location.is_persistent() && store_.saw_other_token()) {
      throw UsageError("the group at " + location.to_string() + " has another token" +
                       (location.is_file() ? "; if it has ended, remove the file" : ""));
    }
    if (location.is_persistent() || serves_) {
      store_.append(GroupStore::kDynamicJobKey, pack(DynamicJob{random_nonce(), config().encrypt}));
    }
    return false;
  }
  if (jobs.front().encrypt != config().encrypt) {
    const std::string group = "the group at " + location.to_string();
    throw UsageError((config().encrypt ? describe_encryption_conflict(config().name, group)
                                       : describe_encryption_conflict(group, config().name)) +
                     (location.is_file() ? "; if it has ended, remove the file" : ""));
  }
  job_ = jobs.front().id;
  if (!sockets_.listener) {
    sockets_ =
        open_worker_sockets(config().name, choose_local_address(), config().addressing.port_range);
  }
  const auto earlier = store_.read_as<int>(rank_key_of(config().name));
  store_.update<Roster>(kRosterKey, [&](Roster& roster) {
    sign_up(roster, earlier.empty() ? std::nullopt : std::optional(earlier.front()));
  });
  store_.set(rank_key_of(config().name), pack(self_.rank));
  return true;
}

void Directory::sign_up(Roster& roster, std::optional<int> earlier_rank) {
  if (roster.next_id >= kMaxRanks) {
    throw OverloadedError("the group at " + config().store.to_string() + " has had " +
                          std::to_string(kMaxRanks) + " members, which is all that it can");
  }
  listings_ = roster.members;
  check_reach();
  for (const auto& [id, other] : listings_) {
    // A worker of this name may have signed up a moment ago, and not yet have recorded its rank.
    earlier_rank = other.contact.name == config().name ? other.rank : earlier_rank;
  }
  const bool is_contested = std::ranges::any_of(listings_, [&](const auto& entry) {
    return entry.second.rank == earlier_rank && entry.second.contact.name != config().name;
  });
  const int free_rank =
      is_contested ? roster.unused_rank : earlier_rank.value_or(roster.unused_rank);
  self_ = {roster.next_id, config().rank != GroupConfig::kAnyRank ? config().rank : free_rank,
           sockets_.contact, random_nonce()};
  roster.add(self_);
  listings_.emplace(self_.id, self_);
  unused_rank_ = roster.unused_rank;
}

void Directory::open_store() {
  serves_ = false;
  if (config().store.is_persistent() || try_connecting(store_.server())) {
    store_.connect();
  } else if (config().rank <= 0) {
    try_to_serve();
  }
}

bool Directory::try_to_serve() {
  try {
    if (may_take_over()) {
      store_.serve();
      serves_ = true;
    }
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): another has the port.
  }
  return serves_;
}

std::string Directory::choose_local_address() const {
  const std::string& server = store_.server().address;
  std::string address;
  if (const auto& chosen = store_.chosen_address()) {
    address = *chosen;
  } else if (server.empty()) {
    address = "127.0.0.1";
  } else if (!is_loopback(server)) {
    address = local_address_towards(server);
  } else {
    address = store_.serves_every_interface() ? outward_address() : server;
  }
  store_.require_token_for(address);
  return address;
}

void Directory::check_reach() const {
  const Contact& mine = sockets_.contact;
  for (const auto& [id, listing] : listings_) {
    const Contact& other = listing.contact;
    if (other.network != mine.network &&
        (is_loopback(mine.endpoint.address) || is_loopback(other.endpoint.address))) {
      throw UsageError(other.name + ", listed at " + config().store.to_string() +
                       ", is on another host, and one of the two listens on loopback: set "
                       "TENSORCALL_INTERFACE or TENSORCALL_ADDRESS on all members");
    }
  }
}

std::vector<Listing> Directory::earlier_members() const {
  std::vector<Listing> members;
  for (const auto& [id, listing] : listings_) {
    if (id < self_.id) {
      members.push_back(listing);
    }
  }
  return members;
}

void Directory::finish_joining(const std::vector<Rank>& gone) {
  try {
    if (!gone.empty()) {
      store_.update<Roster>(kRosterKey, [&](Roster& roster) {
        for (const Rank id : gone) {
          listings_.erase(id);
          roster.members.erase(id);
        }
      });
    }
  } catch (const c10::DistError&) {  // NOLINT(bugprone-empty-catch): it only saves others time.
  }
  if (!serves_) {
    store_.close();
  }
}

void Directory::add(const Listing& listing) {
  listings_.try_emplace(listing.id, listing);
  if (serves_) {
    store_.update<Roster>(kRosterKey, [&](Roster& roster) { roster.add(listing); });
  }
}

void Directory::remove(Rank id) {
  if (const auto gone = listings_.extract(id)) {
    const Listing& listing = gone.mapped();
    past_ranks_[listing.contact.name] = listing.rank;
    earlier_members_gone_ += id < self_.id ? 1 : 0;
    unused_id_ = std::max(unused_id_, id + 1);
    unused_rank_ = std::max(unused_rank_, listing.rank + 1);
  }
}

bool Directory::take_over_if_vacant() {
  if (!may_take_over() || !try_to_serve()) {
    return may_take_over();
  }
  Roster roster{unused_id_, unused_rank_};
  for (const auto& [name, rank] : past_ranks_) {
    store_.set(rank_key_of(name), pack(rank));
  }
  Rank position = earlier_members_gone_;  // So two successors in a row skip to different ids.
  for (const auto& [id, listing] : listings_) {
    roster.add(listing);
    store_.set(rank_key_of(listing.contact.name), pack(listing.rank));
    position += id <= self_.id ? 1 : 0;
  }
  roster.next_id += position * kIdsSkippedByNewStore;
  store_.set(kRosterKey, pack(roster));
  // This is last, because newcomers wait for it.
  store_.append(GroupStore::kDynamicJobKey, pack(DynamicJob{job_, config().encrypt}));
  return false;
}

void Directory::close() {
  is_on_stores_host_ = false;
  store_.close();
}

}  // namespace tensorcall::detail
