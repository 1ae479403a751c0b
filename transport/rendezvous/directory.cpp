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
    : store_(std::move(config)),
      is_on_stores_host_(!store_.config().store.is_persistent() &&
                         can_bind({store_.server().address, 0})) {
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
  const std::vector<Bytes> jobs = store_.read(GroupStore::kDynamicJobKey);
  if (jobs.empty()) {
    if (location.is_persistent() && store_.saw_other_token()) {
      throw UsageError("the group at " + location.to_string() + " has another token" +
                       (location.is_file() ? "; if it has ended, remove the file" : ""));
    }
    if (location.is_persistent() || serves_) {
      store_.append(GroupStore::kDynamicJobKey, random_nonce());
    }
    return false;
  }
  job_ = jobs.front();
  if (!sockets_.listener) {
    sockets_ =
        open_worker_sockets(config().name, choose_local_address(), config().addressing.port_range);
  }
  read_listings();
  check_reach();
  self_ = {listings_.empty() ? 0 : listings_.rbegin()->first + 1, choose_rank(), sockets_.contact,
           random_nonce()};
  if (self_.id >= kMaxRanks) {
    throw OverloadedError("the group at " + location.to_string() + " has had " +
                          std::to_string(kMaxRanks) + " members, which is all that it can");
  }
  store_.append(kListingsKey, pack(self_));
  read_listings();
  store_.reset_backoff();
  const auto claimed = listings_.find(self_.id);
  return claimed != listings_.end() && claimed->second.nonce == self_.nonce;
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

void Directory::read_listings() {
  listings_.clear();
  for (const Listing& listing : store_.read_as<Listing>(kListingsKey)) {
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
      store_.append(kListingsKey, pack(listings_.at(id)));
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
    store_.append(kListingsKey, pack(listing));
  }
}

bool Directory::take_over_if_vacant() {
  if (!may_take_over() || !try_to_serve()) {
    return may_take_over();
  }
  Rank position = 0;  // So that two successors in a row do not skip to the same id.
  for (const auto& [id, listing] : listings_) {
    store_.append(kListingsKey, pack(listing));
    position += id <= self_.id && !listing.gone ? 1 : 0;
  }
  const Rank skipped = listings_.rbegin()->first + position * kIdsSkippedByNewStore;
  store_.append(kListingsKey, pack(Listing{.id = skipped, .rank = -1, .gone = true}));
  store_.append(GroupStore::kDynamicJobKey, job_);  // Last, because newcomers wait for it.
  return false;
}

void Directory::close() {
  is_on_stores_host_ = false;
  store_.close();
}

}  // namespace tensorcall::detail
