#include <algorithm>
#include <map>
#include <thread>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/transport/rendezvous.h>
#include <tensorcall/transport/socket.h>
#include <tensorcall/wire/error.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

constexpr const char* kJobKey = "tensorcall/1/job";
// After a conflict, how long rank 0 lets the others come and hear of it too.
constexpr auto kCourtesy = 3s;
// Only a rank that died after joining uses this up.
constexpr auto kLongestFarewell = 15s;

struct SignedRecord {
  Bytes record;
  Bytes signature;
};

struct Contribution {
  Rank rank;
  Bytes value;
};

std::vector<uint8_t> to_store_value(const Bytes& bytes) {
  return {bytes.begin(), bytes.end()};
}

/// What makes this list no group, apart from missing ranks. Empty if nothing does.
std::string find_conflict(const std::vector<Member>& members) {
  std::map<Rank, const Member*> by_rank;
  std::map<std::string, const Member*> by_name;
  for (const Member& member : members) {
    const std::string rank = std::to_string(member.rank);
    if (const Member& first = members.front(); member.world_size != first.world_size) {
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
  std::vector<std::string> missing;
  for (Rank rank = 0; rank < world_size; ++rank) {
    if (std::ranges::none_of(records, [&](const auto& record) { return record.rank == rank; })) {
      missing.push_back(std::to_string(rank));
    }
  }
  return "of " + std::to_string(world_size) + " ranks, these are missing: " + join(missing);
}

template <class T>
std::vector<T> unpack_all(std::vector<Bytes> records) {
  std::vector<T> values;
  values.reserve(records.size());
  for (Bytes& record : records) {
    values.push_back(unpack<T>(std::move(record)));
  }
  return values;
}

std::string address_of_store_host(const std::string& host) {
  const auto addresses = resolve(host);
  if (addresses.empty()) {
    throw UsageError("the store's host '" + host + "' does not resolve");
  }
  return addresses.front();
}

}  // namespace

void check_no_conflict(const std::vector<Member>& members) {
  if (const std::string conflict = find_conflict(members); !conflict.empty()) {
    throw UsageError("cannot start the group: " + printable(conflict));
  }
}

Rendezvous::Rendezvous(GroupConfig config)
    : config_(std::move(config)),
      signer_(config_.token),
      deadline_(deadline_after(config_.timeout)) {
  const auto chosen_address = config_.addressing.chosen_address();
  if (chosen_address) {
    require_token_for(*chosen_address);
  }
  if (!config_.store.is_file()) {
    server_ = {address_of_store_host(config_.store.host), config_.store.port};
    if (!config_.store.hosted_by_launcher) {
      require_token_for(server_.address);
    }
  }
  const Member self{config_.name,       config_.rank,    config_.world_size,
                    network_identity(), server_.address, random_nonce()};
  try {
    if (config_.rank == 0) {
      join_as_leader(self);
    } else {
      join_as_follower(self);
    }
    check_members();
    local_address_ = chosen_address ? *chosen_address : choose_local_address();
    require_token_for(local_address_);
  } catch (...) {
    leave();
    throw;
  }
}

Rendezvous::~Rendezvous() {
  leave();
}

void Rendezvous::open_store() {
  const StoreLocation& location = config_.store;
  if (location.is_file()) {
    store_ = open_file_store(location.path);
  } else if (config_.rank != 0 || location.hosted_by_launcher) {
    store_ = reach_store(server_, deadline_);
  } else {
    // A name can mean another address to other hosts. Here it often means 127.0.1.1.
    const bool is_name = location.host != server_.address && location.host != "localhost" &&
                         location.host.find(':') == std::string::npos;
    store_ = serve_store(server_, is_name && may_leave_loopback());
  }
}

void Rendezvous::join_as_leader(const Member& self) {
  open_store();
  job_ = random_nonce();
  append_record(job_ + "/members", pack(self));
  store_->set(kJobKey, to_store_value(sign_record(kJobKey, job_)));
  bool conflict = false;
  do {
    if (read_records(kJobKey) != std::vector{job_}) {
      throw UsageError("rank 0 is claimed by another process at " + config_.store.to_string());
    }
    members_ = unpack_all<Member>(read_records(job_ + "/members"));
    if (!conflict && !find_conflict(members_).empty()) {
      conflict = true;
      deadline_ = std::min(deadline_, Clock::now() + kCourtesy);
    }
  } while (std::ssize(members_) < config_.world_size && pause());
  append_record(job_ + "/roster", pack(members_));
}

void Rendezvous::join_as_follower(const Member& self) {
  std::string trouble = "rank 0 did not answer";
  do {
    try {
      if (!store_) {
        open_store();
      }
      if (follow_current_job(self)) {
        return;
      }
    } catch (const c10::DistError& error) {
      // The server may have been that of the previous group on this port, and about to close.
      trouble = std::string("the store failed: ") + error.what_without_backtrace();
      store_.reset();
    }
    if (saw_other_token_ && !config_.store.is_persistent()) {
      throw UsageError("rank 0 at " + config_.store.to_string() + " has another token");
    }
  } while (pause());
  if (store_ && !job_.empty()) {
    trouble =
        missing_ranks(unpack_all<Member>(read_records(job_ + "/members")), config_.world_size);
  }
  time_out(trouble);
}

bool Rendezvous::follow_current_job(const Member& self) {
  // The roster comes first: rank 0 may already have named the next job.
  if (!job_.empty()) {
    for (auto& roster : unpack_all<std::vector<Member>>(read_records(job_ + "/roster"))) {
      if (std::ranges::find(roster, self.nonce, &Member::nonce) != roster.end()) {
        members_ = std::move(roster);
        return true;
      }
    }
  }
  if (const auto jobs = read_records(kJobKey); !jobs.empty() && jobs.front() != job_) {
    job_ = jobs.front();
    append_record(job_ + "/members", pack(self));
    pause_ = {};
  }
  return false;
}

void Rendezvous::check_members() {
  check_no_conflict(members_);
  if (std::ssize(members_) < config_.world_size) {
    time_out(missing_ranks(members_, config_.world_size));
  }
  std::ranges::sort(members_, {}, &Member::rank);
}

std::string Rendezvous::choose_local_address() const {
  const Member& self = members_[config_.rank];
  if (std::ranges::count(members_, self.network_identity, &Member::network_identity) ==
      config_.world_size) {
    return is_loopback(server_.address) ? server_.address : "127.0.0.1";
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

bool Rendezvous::may_leave_loopback() const {
  return !config_.token.empty() || config_.allow_unauthenticated;
}

void Rendezvous::require_token_for(const std::string& address) const {
  if (!is_loopback(address) && !may_leave_loopback()) {
    throw UsageError(
        "this job reaches beyond loopback (" + address +
        "), so its workers need a shared secret: set TENSORCALL_TOKEN to the same value on all of "
        "them, or TENSORCALL_ALLOW_UNAUTHENTICATED=1 on a network that you trust");
  }
}

std::vector<Bytes> Rendezvous::all_gather(const Bytes& mine) {
  const std::string key = job_ + "/round" + std::to_string(rounds_++);
  append_record(key, pack(Contribution{config_.rank, mine}));
  pause_ = {};
  std::vector<Contribution> contributions;
  while (std::ssize(contributions = unpack_all<Contribution>(read_records(key))) <
         config_.world_size) {
    if (!pause()) {
      time_out(missing_ranks(contributions, config_.world_size));
    }
  }
  std::vector<Bytes> values(config_.world_size);
  for (Contribution& contribution : contributions) {
    values.at(contribution.rank) = std::move(contribution.value);
  }
  return values;
}

void Rendezvous::leave() noexcept {
  if (!store_ || members_.empty() || config_.store.is_persistent()) {
    return;
  }
  try {
    const std::string key = job_ + "/left";
    // An append is not acknowledged, so the server's closing cannot fail it.
    if (config_.rank != 0) {
      // Staying until the server has gone keeps the next rendezvous on this port from meeting it.
      const Descriptor witness = try_connecting(server_);
      store_->append(key, {0});
      if (witness) {
        wait_for_hangup(witness, kLongestFarewell);
      }
      return;
    }
    deadline_ = Clock::now() + kLongestFarewell;
    pause_ = {};
    store_->append(key, {0});
    while (store_->get(key).size() < members_.size() && pause()) {
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever is gone has left.
  }
}

Bytes Rendezvous::sign_record(const std::string& key, const Bytes& record) const {
  return pack(SignedRecord{record, signer_.sign(pack(std::pair(key, record)))});
}

void Rendezvous::append_record(const std::string& key, const Bytes& record) {
  store_->append(key, to_store_value(sign_record(key, record)));
}

std::vector<Bytes> Rendezvous::read_records(const std::string& key) {
  if (!store_->check({key})) {
    return {};
  }
  std::vector<Bytes> records;
  for (Reader in(Message{{}, store_->get_to_str(key)}); in.remaining() != 0;) {
    auto [record, signature] = in.read<SignedRecord>();
    if (signer_.verify(pack(std::pair(key, record)), signature)) {
      records.push_back(std::move(record));
    } else {
      saw_other_token_ = true;
    }
  }
  return records;
}

bool Rendezvous::pause() {
  pause_ = std::clamp<Duration>(pause_ * 3 / 2, 500us, 25ms);
  std::this_thread::sleep_for(pause_);
  return Clock::now() < deadline_;
}

void Rendezvous::time_out(const std::string& reason) const {
  throw TimeoutError("start-up at " + config_.store.to_string() + " timed out after " +
                     to_text(config_.timeout) + ": " + reason +
                     (saw_other_token_ ? "; the store has entries made with another token" : ""));
}

}  // namespace tensorcall::detail
