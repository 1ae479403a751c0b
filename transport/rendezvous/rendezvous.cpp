#include <algorithm>
#include <map>
#include <set>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/transport/rendezvous/rendezvous.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

constexpr const char* kJobKey = "tensorcall/1/job";
// After a conflict, how long rank 0 lets the others come and hear of it too.
constexpr auto kTimeToReportConflict = 3s;
// Only a rank that died after joining uses this up.
constexpr auto kLongestLeave = 15s;

struct Contribution {
  Rank rank;
  /// If the rank has failed, this is the cause.
  Bytes value;
  bool has_failed = false;
};

/// Returns why these members cannot be one group, missing ranks aside, or else an empty string.
std::string find_conflict(const std::vector<Member>& members) {
  std::map<Rank, const Member*> by_rank;
  std::map<std::string, const Member*> by_name;
  for (const Member& member : members) {
    const std::string rank = std::to_string(member.rank);
    const Member& first = members.front();
    if (member.version != first.version) {
      return "rank " + rank + " has protocol version " + std::to_string(member.version) +
             ", and rank " + std::to_string(first.rank) + " has " + std::to_string(first.version);
    }
    if (member.world_size != first.world_size) {
      return "rank " + rank + " has world size " + std::to_string(member.world_size) +
             ", and rank " + std::to_string(first.rank) + " has " +
             std::to_string(first.world_size);
    }
    if (const auto [other, fresh] = by_rank.emplace(member.rank, &member); !fresh) {
      return "rank " + rank + " is claimed by both '" + other->second->name + "' and '" +
             member.name + "'";
    }
    if (const auto [other, fresh] = by_name.emplace(member.name, &member); !fresh) {
      return "the name '" + member.name + "' is used by ranks " +
             std::to_string(other->second->rank) + " and " + rank;
    }
  }
  return {};
}

template <class Records>
std::string missing_ranks(const Records& records, int world_size) {
  std::set<Rank> present;
  for (const auto& record : records) {
    present.insert(record.rank);
  }
  std::vector<std::string> missing;
  for (Rank rank = 0; rank < world_size; ++rank) {
    if (!present.contains(rank)) {
      missing.push_back(std::to_string(rank));
    }
  }
  return "of " + std::to_string(world_size) + " ranks, these are missing: " + join(missing);
}

/// Rank 0 has a connection to every other rank, at the meeting and when the group stops.
void make_room_for_descriptors(const GroupConfig& group) {
  constexpr uint64_t kForTheWorkerItself = 32;
  const auto peers = static_cast<uint64_t>(group.world_size - 1);
  const uint64_t limit =
      raise_descriptor_limit(descriptors_wanted_for(peers, group.most_strangers));
  const auto describe = [&](uint64_t needed) {
    return "a worker that talks to " + std::to_string(peers) + " peers can need " +
           std::to_string(needed) + " file descriptors, and the hard limit allows " +
           std::to_string(limit) + ": raise ulimit -Hn";
  };
  const uint64_t needed = 2 * peers + kForTheWorkerItself;
  if (group.rank == 0 && limit < peers + kForTheWorkerItself) {
    throw UsageError(describe(needed));
  }
  if (limit < needed) {
    log_warning(group.name, describe(needed));
  }
}

}  // namespace

void check_no_conflict(const std::vector<Member>& members) {
  if (const std::string conflict = find_conflict(members); !conflict.empty()) {
    throw UsageError("cannot start the group: " + printable(conflict));
  }
}

Rendezvous::Rendezvous(GroupConfig group) : store_(std::move(group)) {
  make_room_for_descriptors(config());
  const Member self{config().name,      config().rank,           config().world_size,
                    network_identity(), store_.server().address, random_nonce()};
  try {
    if (config().rank == 0) {
      join_as_leader(self);
    } else {
      join_as_follower(self);
    }
    check_members();
    together([this] {
      const auto& chosen = store_.chosen_address();
      local_address_ = chosen ? *chosen : choose_local_address();
      store_.require_token_for(local_address_);
    });
  } catch (...) {
    leave();
    throw;
  }
}

Rendezvous::~Rendezvous() {
  leave();
}

void Rendezvous::join_as_leader(const Member& self) {
  config().store.is_persistent() ? store_.connect() : store_.serve();
  if (config().reserves_store) {
    reservation_ = store_.reserve();
  }
  job_ = random_nonce();
  store_.append(job_ + "/members", pack(self));
  store_.set(kJobKey, job_);
  bool conflict = false;
  do {
    if (store_.read(kJobKey) != std::vector{job_}) {
      throw UsageError("rank 0 is claimed by another process at " + config().store.to_string());
    }
    members_ = store_.read_as<Member>(job_ + "/members");
    if (!conflict && !find_conflict(members_).empty()) {
      conflict = true;
      store_.set_deadline(std::min(store_.deadline(), Clock::now() + kTimeToReportConflict));
    }
  } while (std::ssize(members_) < config().world_size && store_.back_off());
  store_.append(job_ + "/roster", pack(members_));
}

void Rendezvous::join_as_follower(const Member& self) {
  const auto trouble = store_.retry([&] {
    if (!store()) {
      store_.connect();
    }
    return follow_current_job(self);
  });
  if (trouble) {
    store_.time_out(
        store() && !job_.empty()
            ? missing_ranks(store_.read_as<Member>(job_ + "/members"), config().world_size)
            : *trouble);
  }
}

bool Rendezvous::follow_current_job(const Member& self) {
  // The final list is read first: rank 0 may already have named the next job.
  if (!job_.empty()) {
    for (auto& final_list : store_.read_as<std::vector<Member>>(job_ + "/roster")) {
      if (std::ranges::find(final_list, self.nonce, &Member::nonce) != final_list.end()) {
        members_ = std::move(final_list);
        return true;
      }
    }
  }
  if (const auto jobs = store_.read(kJobKey); !jobs.empty() && jobs.front() != job_) {
    job_ = jobs.front();
    store_.append(job_ + "/members", pack(self));
    store_.reset_backoff();
    if (!config().store.is_persistent()) {
      store_.await(job_ + "/roster");  // A store that is served for this group has no next job.
      return follow_current_job(self);
    }
  } else if (jobs.empty() && !config().store.is_persistent() &&
             !store_.read(GroupStore::kDynamicJobKey).empty()) {
    throw UsageError("the group at " + config().store.to_string() +
                     " is dynamic: set options.dynamic and no world size, or use another address");
  }
  return false;
}

void Rendezvous::check_members() {
  check_no_conflict(members_);
  if (std::ssize(members_) < config().world_size) {
    store_.time_out(missing_ranks(members_, config().world_size));
  }
  std::ranges::sort(members_, {}, &Member::rank);
}

std::string Rendezvous::choose_local_address() const {
  const Member& self = members_[config().rank];
  if (std::ranges::count(members_, self.network_identity, &Member::network_identity) ==
      config().world_size) {
    return is_loopback(store_.server().address) ? store_.server().address : "127.0.0.1";
  }
  // The way to the store is one that works. On the store's own host, another member shows it.
  const auto is_outside = [](const std::string& address) {
    return !address.empty() && !is_loopback(address);
  };
  if (is_outside(self.store_address)) {
    return local_address_towards(self.store_address);
  }
  const auto other = std::ranges::find_if(members_, is_outside, &Member::store_address);
  return other == members_.end() ? outward_address() : local_address_towards(other->store_address);
}

std::string Rendezvous::next_round() {
  return job_ + "/round" + std::to_string(rounds_++);
}

void Rendezvous::report_failure() noexcept {
  try {
    const std::string cause = Failure::thrown(std::current_exception()).message;
    const Contribution failure{config().rank, cause, true};
    if (config().rank == 0) {
      store_.set(next_round() + "/all", pack(std::vector{failure}));
    } else {
      store_.append(next_round(), pack(failure));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the store may be the cause.
  }
}

Bytes Rendezvous::collect(const std::string& round) {
  std::vector<Contribution> contributions;
  while (std::ssize(contributions = store_.read_as<Contribution>(round)) < config().world_size &&
         std::ranges::none_of(contributions, &Contribution::has_failed)) {
    if (!store_.back_off()) {
      store_.time_out(missing_ranks(contributions, config().world_size));
    }
  }
  return pack(contributions);
}

std::vector<Bytes> Rendezvous::all_gather(const Bytes& mine) {
  const std::string round = next_round();
  const std::string result = round + "/all";
  store_.append(round, pack(Contribution{config().rank, mine}));
  store_.reset_backoff();
  if (config().rank == 0) {
    store_.set(result, collect(round));
  }
  std::vector<Bytes> results;
  while ((results = store_.read(result)).empty()) {
    if (!store_.await(result)) {
      store_.time_out(missing_ranks(store_.read_as<Contribution>(round), config().world_size));
    }
  }
  auto contributions = unpack<std::vector<Contribution>>(std::move(results.front()));
  std::vector<Bytes> values(config().world_size);
  for (Contribution& contribution : contributions) {
    if (contribution.has_failed) {
      const std::string& name = members_.at(contribution.rank).name;
      throw PeerLostError(name + " could not start: " + printable(contribution.value), name);
    }
    values.at(contribution.rank) = std::move(contribution.value);
  }
  return values;
}

void Rendezvous::leave() noexcept {
  if (!store() || members_.empty() || config().store.is_persistent()) {
    return;
  }
  try {
    const std::string key = job_ + "/left";
    if (config().rank != 0) {
      store()->append(key, {0});
      // Staying until the server has gone keeps the next rendezvous on this port from meeting it.
      store_.await_hangup(Clock::now() + kLongestLeave);
      return;
    }
    store_.set_deadline(Clock::now() + kLongestLeave);
    store_.reset_backoff();
    store()->append(key, {0});
    while (store()->get(key).size() < members_.size() && store_.back_off()) {
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever is gone has left.
  }
}

}  // namespace tensorcall::detail
