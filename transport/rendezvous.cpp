#include <algorithm>
#include <map>
#include <set>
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
// How long rank 0 stays for the others, so that they can read a verdict too.
constexpr auto kCourtesy = 3s;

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

}  // namespace

Rendezvous::Rendezvous(GroupConfig config)
    : config_(std::move(config)),
      signer_(config_.token),
      deadline_(deadline_after(config_.timeout)) {
  const Member self{config_.name, config_.rank, config_.world_size, network_identity(),
                    random_nonce()};
  try {
    if (!config_.store.is_file()) {
      local_address_ = local_address_towards(config_.store.address());
      require_token();
    }
    if (config_.rank == 0) {
      join_as_leader(self);
    } else {
      join_as_follower(self);
    }
    check_members();
    if (config_.store.is_file()) {
      const bool one_host = std::ranges::all_of(members_, [&](const Member& member) {
        return member.network_identity == self.network_identity;
      });
      local_address_ = one_host ? "127.0.0.1" : outward_address();
      require_token();
    }
  } catch (...) {
    leave();
    throw;
  }
}

Rendezvous::~Rendezvous() {
  leave();
}

void Rendezvous::join_as_leader(const Member& self) {
  store_ = open_store(config_.store, 0, deadline_);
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
        store_ = open_store(config_.store, config_.rank, deadline_);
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
  if (const std::string conflict = find_conflict(members_); !conflict.empty()) {
    throw UsageError("cannot start the group: " + printable(conflict));
  }
  if (std::ssize(members_) < config_.world_size) {
    time_out(missing_ranks(members_, config_.world_size));
  }
  std::ranges::sort(members_, {}, &Member::rank);
}

void Rendezvous::require_token() const {
  if (!is_loopback(local_address_) && config_.token.empty() && !config_.allow_unauthenticated) {
    throw UsageError(
        "this job reaches beyond loopback (" + local_address_ +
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
  if (!store_ || members_.empty()) {
    return;
  }
  try {
    const std::string key = job_ + "/left";
    if (config_.rank != 0) {
      store_->append(key, {0});  // Not acknowledged, so the server's closing cannot fail it.
    } else if (!config_.store.is_persistent()) {
      deadline_ = Clock::now() + 10 * kCourtesy;
      pause_ = {};
      store_->append(key, {0});
      while (store_->get(key).size() < members_.size() && pause()) {
      }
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
