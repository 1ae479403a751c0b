#pragma once

#include <cstdint>
#include <memory>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/transport/shared_file.h>

namespace tensorcall::detail {

/// Sums small tensors over ranks on one host, through memory that they share. Gloo takes a
/// millisecond for that, nearly all of it to wake its threads.
///
/// Each rank writes its tensor to a slot, waits for the others, and adds all slots in the order of
/// the ranks. It waits only briefly. If one is late, all of them wait in the group's own
/// all-reduce, which also notices a death or a timeout.
///
/// One thread at a time may use it.
class HostSum {
 public:
  static constexpr int kMostRanks = 16;
  static constexpr size_t kMostBytes = size_t{1} << 20U;

  /// Returns the size of the file that this many ranks share.
  static size_t file_size(int ranks);
  /// Returns null if the system refuses.
  static std::unique_ptr<HostSum> map(const SharedFile& file, int rank, int ranks);

  /// Sums a contiguous tensor on the CPU in place. `all_reduce` does that too, on the group.
  void sum(const at::Tensor& tensor, c10::function_ref<void()> all_reduce);

 private:
  struct Slot;
  struct Meetings;

  HostSum(SharedFile::Mapping memory, int rank, int ranks)
      : memory_(std::move(memory)), rank_(rank), ranks_(ranks) {}
  Slot& slot_of(int rank) const;
  /// Returns whether all ranks have come in time. They all get the same answer.
  bool meet() const;
  bool have_all_written(size_t bytes) const;

  const SharedFile::Mapping memory_;
  const int rank_;
  const int ranks_;
  /// A forked child must not write its parent's slot.
  const uint64_t fork_depth_ = fork_depth();
  uint64_t round_ = 0;
  /// The ranks have fallen out of step, and their rounds no longer match.
  bool is_given_up_ = false;
};

}  // namespace tensorcall::detail
