#include <algorithm>

#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/base/error.h>
#include <tensorcall/transport/rendezvous/group_config.h>
#include <tensorcall/wire/codec.h>

namespace tensorcall::detail {

void check_worker_name(const std::string& name) {
  const auto is_allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == ':';
  };
  if (name.empty() || name.size() > kLongestWorkerName || !std::ranges::all_of(name, is_allowed)) {
    throw UsageError("the worker name '" + printable(name) + "' is not 1 to " +
                     std::to_string(kLongestWorkerName) + " letters, digits, '_', '-' and ':'");
  }
}

Membership::Membership(Rank self, WorkerInfo info, bool dynamic)
    : own_rank_(self), dynamic_(dynamic) {
  introduce(self, std::move(info));
  admit(self);
}

Membership::Standing Membership::standing(int64_t rank) const {
  const Entry* entry = entries_.find(rank);
  return entry == nullptr ? Standing::Unknown : entry->standing.load();
}

void Membership::check_known(int64_t rank) const {
  if (!contains(rank)) {
    Reader::fail("it names a worker that does not exist");
  }
}

const WorkerInfo& Membership::info(Rank rank) const {
  static const auto& stranger = *new WorkerInfo{"a worker that never joined", -1};
  return contains(rank) && !entries_.find(rank)->info.name.empty() ? entries_.find(rank)->info
                                                                   : stranger;
}

std::optional<Rank> Membership::look_up(const Target& target) const {
  const auto in = [](const auto& table, const auto& key) {
    const auto found = table.find(key);
    return found == table.end() ? std::nullopt : std::optional(found->second);
  };
  std::unique_lock lock(mutex_, std::defer_lock);
  if (dynamic_) {
    lock.lock();
  }
  return target.name ? in(by_name_, *target.name) : in(by_rank_, target.rank.value_or(-1));
}

Rank Membership::find(const Target& target) const {
  if (const auto found = look_up(target)) {
    if (const WorkerInfo& worker = info(*found); target.rank && *target.rank != worker.rank) {
      throw UsageError(worker.name + " has rank " + std::to_string(worker.rank) + ", not " +
                           std::to_string(*target.rank),
                       worker.name);
    }
    return *found;
  }
  constexpr size_t kMostListed = 8;
  const std::vector<Rank> all = visible();
  std::vector<std::string> listed;
  for (size_t i = 0; i < std::min(all.size(), kMostListed); ++i) {
    listed.push_back(target.name ? name(all[i]) : std::to_string(info(all[i]).rank));
  }
  const std::string list = join(listed) + (all.size() > kMostListed ? " and more" : "");
  if (target.name) {
    throw UsageError("no worker is named '" + *target.name + "'; there are " + list, *target.name);
  }
  throw UsageError("no worker has rank " + std::to_string(target.rank.value_or(-1)) +
                   "; the ranks are " +
                   (dynamic_ ? list : "0 to " + std::to_string(all.size() - 1)));
}

std::vector<Rank> Membership::list(Standing first, Standing last) const {
  std::vector<Rank> ranks;
  entries_.for_each([&](Rank rank, const Entry& entry) {
    if (const Standing standing = entry.standing; standing >= first && standing <= last) {
      ranks.push_back(rank);
    }
  });
  std::ranges::sort(ranks, {}, [this](Rank rank) { return info(rank).rank; });
  return ranks;
}

std::vector<Rank> Membership::visible() const {
  return list(Standing::Present, dynamic_ ? Standing::Present : Standing::Lost);
}

void Membership::introduce(Rank rank, WorkerInfo info, Endpoint status) {
  entries_[rank].info = std::move(info);
  entries_[rank].status = std::move(status);
  entries_[rank].standing = Standing::Introduced;
}

void Membership::admit(Rank rank) {
  const std::scoped_lock lock(mutex_);
  by_name_[name(rank)] = rank;
  by_rank_[info(rank).rank] = rank;
  entries_[rank].standing = Standing::Present;
}

void Membership::mark_leaving(Rank peer) {
  entries_[peer].loss = name(peer) + " has left the group";
  entries_[peer].has_left = true;
  entries_[peer].standing = Standing::Leaving;
}

void Membership::mark_lost(Rank peer, const std::string& cause) {
  if (takes_calls(peer)) {
    entries_[peer].loss = name(peer) + " was lost: " + cause;
  }
  entries_[peer].standing = Standing::Lost;
}

}  // namespace tensorcall::detail
