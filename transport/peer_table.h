#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// An entry for each worker, made on first use, since a dynamic group has no size. Entries never
/// move. Any thread may call any method, and finding an entry takes no lock.
template <class T>
class PeerTable {
 public:
  PeerTable() = default;
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;

  ~PeerTable() {
    for_each([](Rank, T& entry) { delete &entry; });
    for (const auto& page : pages_) {
      delete page.load();
    }
  }

  /// The rank must be below `kMaxRanks`.
  T& operator[](Rank rank) {
    T* entry = find(rank);
    return entry != nullptr ? *entry : add(rank);
  }

  /// Returns null if the rank has no entry. Any number may be asked for.
  T* find(int64_t rank) const {
    if (rank < 0 || rank >= kMaxRanks) {
      return nullptr;
    }
    const Page* page = pages_[rank / kPageSize].load(std::memory_order_acquire);
    return page == nullptr ? nullptr : (*page)[rank % kPageSize].load(std::memory_order_acquire);
  }

  /// Calls `visit(rank, entry)` in the order of the ranks.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Rank rank = 0; rank < end_; ++rank) {
      if (T* entry = find(rank)) {
        visit(rank, *entry);
      }
    }
  }

 private:
  static constexpr Rank kPageSize = 1024;
  using Page = std::array<std::atomic<T*>, kPageSize>;

  T& add(Rank rank) {
    const std::scoped_lock lock(growing_);
    auto& page = pages_.at(rank / kPageSize);
    if (page.load() == nullptr) {
      page = new Page{};
    }
    auto& entry = (*page.load())[rank % kPageSize];
    if (entry.load() == nullptr) {
      entry = new T{};
    }
    if (end_ <= rank) {
      end_ = rank + 1;
    }
    return *entry.load();
  }

  std::array<std::atomic<Page*>, kMaxRanks / kPageSize> pages_{};
  std::atomic<Rank> end_ = 0;
  std::mutex growing_;
};

}  // namespace tensorcall::detail
