#include <algorithm>

#include <tensorcall/agent/membership.h>
#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

void check_worker_name(const std::string& name) {
  constexpr size_t kLongest = 127;
  const auto is_allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == ':';
  };
  if (name.empty() || name.size() > kLongest || !std::ranges::all_of(name, is_allowed)) {
    throw UsageError("the worker name '" + printable(name) +
                     "' is not 1 to 127 letters, digits, '_', '-' and ':'");
  }
}

Membership::Membership(std::vector<WorkerInfo> workers, Rank self)
    : workers_(std::move(workers)), self_(self), losses_(workers_.size()) {
  for (const WorkerInfo& worker : workers_) {
    ranks_.emplace(worker.name, worker.rank);
  }
}

const WorkerInfo& Membership::find(const Target& target) const {
  if (!target.name) {
    const int64_t rank = target.rank.value_or(-1);
    if (!contains(rank)) {
      throw UsageError("no worker has rank " + std::to_string(rank) + "; the ranks are 0 to " +
                       std::to_string(size() - 1));
    }
    return workers_[rank];
  }
  const auto found = ranks_.find(*target.name);
  if (found == ranks_.end()) {
    constexpr size_t kMostListed = 8;
    std::vector<std::string> names;
    for (size_t i = 0; i < std::min(workers_.size(), kMostListed); ++i) {
      names.push_back(workers_[i].name);
    }
    throw UsageError("no worker is named '" + *target.name + "'; there are " + join(names) +
                         (workers_.size() > kMostListed ? " and more" : ""),
                     *target.name);
  }
  if (target.rank && *target.rank != found->second) {
    throw UsageError(*target.name + " has rank " + std::to_string(found->second) + ", not " +
                         std::to_string(*target.rank),
                     *target.name);
  }
  return workers_[found->second];
}

void Membership::mark_lost(Rank peer, const std::string& cause) {
  losses_[peer].description = name(peer) + " was lost: " + cause;
  losses_[peer].happened = true;
}

}  // namespace tensorcall::detail
