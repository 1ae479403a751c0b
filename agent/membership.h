#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <tensorcall/agent/worker.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Throws a UsageError unless the text can be a worker's name.
void check_worker_name(const std::string& name);

/// Who is in the group, and who has been lost. Any thread may read it.
class Membership {
 public:
  Membership(std::vector<WorkerInfo> workers, Rank self);

  const WorkerInfo& self() const { return workers_[self_]; }
  const std::vector<WorkerInfo>& workers() const { return workers_; }
  Rank size() const { return static_cast<Rank>(workers_.size()); }
  bool contains(int64_t rank) const { return rank >= 0 && rank < size(); }
  const std::string& name(Rank rank) const { return workers_[rank].name; }
  /// Throws a UsageError if there is no such worker.
  const WorkerInfo& find(const Target& target) const;

  /// By one thread, and once for a peer.
  void mark_lost(Rank peer, const std::string& cause);
  bool is_lost(Rank peer) const { return losses_[peer].happened; }
  /// "worker1 was lost: ...", for a peer that is.
  const std::string& describe_loss(Rank peer) const { return losses_[peer].description; }

 private:
  struct Loss {
    std::string description;
    std::atomic<bool> happened = false;  // Set after the description.
  };

  const std::vector<WorkerInfo> workers_;
  const Rank self_;
  std::unordered_map<std::string, Rank> ranks_;
  std::vector<Loss> losses_;
};

}  // namespace tensorcall::detail
