#include <algorithm>
#include <system_error>

#include <c10/util/Exception.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/rendezvous/directory.h>

namespace tensorcall::detail {
namespace {

constexpr const char* kListingsKey = "tensorcall/1/dynamic/members";
// A store that went down may have given out ids that its successor has not heard of yet.
constexpr Rank kIdsSkippedByNewStore = 16;

bool can_bind(const Endpoint& endpoint) {
  try {
    bind_to(endpoint);
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace

Directory::Directory(GroupConfig config)
    : place_(std::move(config)),
      is_on_stores_host_(!place_.config().store.is_persistent() &&
                         can_bind({place_.server().address, 0})) {
  if (const auto trouble = place_.keep_trying([this] { return try_to_sign_up(); })) {
    place_.time_out(*trouble + "; a group of fixed size takes no newcomer");
  }
}

bool Directory::try_to_sign_up() {
  const StoreLocation& location = config().store;
  if (place_.is_marked_as_fixed()) {
    throw UsageError("a dynamic worker cannot join the group of fixed size at " +
                     location.to_string() +
                     (location.is_file() ? "; if that has ended, remove the file" : ""));
  }
  if (!place_.store()) {
    open_store();
    return false;  // The store, too, may be marked.
  }
  const std::vector<Bytes> jobs = place_.read(MeetingPlace::kDynamicJobKey);
  if (jobs.empty()) {
    if (location.is_persistent() && place_.saw_other_token()) {
      throw UsageError("the group at " + location.to_string() + " has another token" +
                       (location.is_file() ? "; if it has ended, remove the file" : ""));
    }
    if (location.is_persistent() || serves_) {
      place_.append(MeetingPlace::kDynamicJobKey, random_nonce());
    }
    return false;
  }
  job_ = jobs.front();
  if (!station_.listener) {
    station_ = open_station(config(), choose_local_address());
  }
  read_listings();
  check_reach();
  self_ = {listings_.empty() ? 0 : listings_.rbegin()->first + 1, choose_rank(), station_.contact,
           random_nonce()};
  if (self_.id >= kMaxRanks) {
    throw OverloadedError("the group at " + location.to_string() + " has had " +
                          std::to_string(kMaxRanks) + " members, which is all that it can");
  }
  place_.append(kListingsKey, pack(self_));
  read_listings();
  place_.quicken();
  const auto claimed = listings_.find(self_.id);
  return claimed != listings_.end() && claimed->second.nonce == self_.nonce;
}

void Directory::open_store() {
  serves_ = false;
  if (config().store.is_persistent() || try_connecting(place_.server())) {
    place_.visit();
  } else if (config().rank <= 0) {
    try_to_serve();
  }
}

bool Directory::try_to_serve() {
  try {
    if (may_take_over()) {
      place_.serve();
      serves_ = true;
    }
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): another has the port.
  }
  return serves_;
}

void Directory::read_listings() {
  listings_.clear();
  for (const Listing& listing : place_.read_as<Listing>(kListingsKey)) {
    listings_.try_emplace(listing.id, listing).first->second.gone |= listing.gone;
  }
}

int Directory::choose_rank() const {
  if (config().rank != GroupConfig::kAnyRank) {
    return config().rank;
  }
  int unused = 0;
  std::optional<int> earlier;
  for (const auto& [id, listing] : listings_) {
    unused = std::max(unused, listing.rank + 1);
    earlier = listing.contact.name == config().name ? listing.rank : earlier;
  }
  const bool is_contested = std::ranges::any_of(listings_, [&](const auto& entry) {
    const Listing& other = entry.second;
    return !other.gone && other.rank == earlier && other.contact.name != config().name;
  });
  return is_contested ? unused : earlier.value_or(unused);
}

std::string Directory::choose_local_address() const {
  const std::string& server = place_.server().address;
  std::string address;
  if (const auto& chosen = place_.chosen_address()) {
    address = *chosen;
  } else if (server.empty()) {
    address = "127.0.0.1";
  } else if (!is_loopback(server)) {
    address = local_address_towards(server);
  } else {
    address = place_.serves_every_interface() ? outward_address() : server;
  }
  place_.require_token_for(address);
  return address;
}

void Directory::check_reach() const {
  const Contact& mine = station_.contact;
  for (const auto& [id, listing] : listings_) {
    const Contact& other = listing.contact;
    if (!listing.gone && other.network != mine.network &&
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
    if (id < self_.id && !listing.gone) {
      members.push_back(listing);
    }
  }
  return members;
}

void Directory::finish_joining(const std::vector<Rank>& gone) {
  try {
    for (const Rank id : gone) {
      listings_.at(id).gone = true;
      place_.append(kListingsKey, pack(listings_.at(id)));
    }
  } catch (const c10::DistError&) {  // NOLINT(bugprone-empty-catch): it only saves others time.
  }
  if (!serves_) {
    place_.close();
  }
}

void Directory::add(const Listing& listing) {
  listings_.try_emplace(listing.id, listing);
  if (serves_) {
    place_.append(kListingsKey, pack(listing));
  }
}

bool Directory::take_over_if_vacant() {
  if (!may_take_over() || !try_to_serve()) {
    return may_take_over();
  }
  Rank place_in_line = 0;  // So that two successors in a row do not skip to the same id.
  for (const auto& [id, listing] : listings_) {
    place_.append(kListingsKey, pack(listing));
    place_in_line += id <= self_.id && !listing.gone ? 1 : 0;
  }
  const Rank skipped = listings_.rbegin()->first + place_in_line * kIdsSkippedByNewStore;
  place_.append(kListingsKey, pack(Listing{.id = skipped, .rank = -1, .gone = true}));
  place_.append(MeetingPlace::kDynamicJobKey, job_);  // Last, because newcomers wait for it.
  return false;
}

void Directory::close() {
  is_on_stores_host_ = false;
  place_.close();
}

}  // namespace tensorcall::detail
