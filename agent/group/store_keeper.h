#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/transport/rendezvous/directory.h>

namespace tensorcall::detail {

/// Keeps a dynamic group's store served and complete, so that newcomers find the group and do not
/// found another. It has a thread of its own, because the store blocks and the pool may be full.
///
/// Any thread may call any method. Between `start` and `stop` the directory belongs to that thread,
/// and `mutex_` guards the rest.
class StoreKeeper {
 public:
  explicit StoreKeeper(std::unique_ptr<Directory> directory) : directory_(std::move(directory)) {}
  StoreKeeper(const StoreKeeper&) = delete;
  StoreKeeper& operator=(const StoreKeeper&) = delete;
  ~StoreKeeper() { stop(); }

  /// The thread that joins may use the directory until `start`.
  Directory& directory() { return *directory_; }
  void start();
  /// Frees the store's port, for good.
  void stop();

  void add_member(const Listing& listing);
  void remove_member(Rank id);
  /// A member is gone or going, and may have served the store. Done once that has been looked into.
  FuturePtr suspect_vacancy();

 private:
  void run();

  const std::unique_ptr<Directory> directory_;
  std::mutex stopping_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Listing> newcomers_;
  std::vector<Rank> gone_;
  std::vector<FuturePtr> suspicions_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace tensorcall::detail
