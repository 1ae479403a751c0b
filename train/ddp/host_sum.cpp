#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <ranges>
#include <sys/mman.h>
#include <thread>

#include <ATen/ops/from_blob.h>

#include <tensorcall/base/time.h>
#include <tensorcall/train/ddp/host_sum.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::milliseconds kLongestMeeting{2};

}  // namespace

// A rank can be a round ahead of another, and never two. So there are two of everything.
struct HostSum::Meetings {
  struct Meeting {
    uint32_t round;
    uint16_t arrived;
    /// This is not 0 once a rank has stopped waiting.
    uint16_t is_closed;
  };
  static_assert(std::atomic<Meeting>::is_always_lock_free, "a lock would not be shared");

  alignas(64) std::array<std::atomic<Meeting>, 2> of_round;
};

struct HostSum::Slot {
  std::atomic<uint64_t> round;
  std::atomic<uint64_t> bytes;
  alignas(64) std::array<char, kMostBytes> data;
};

size_t HostSum::file_size(int ranks) {
  return sizeof(Meetings) + sizeof(Slot) * 2 * ranks;
}

std::unique_ptr<HostSum> HostSum::map(const SharedFile& file, int rank, int ranks) {
  auto memory = file.size() == file_size(ranks) && file.reserve() ? file.map(MAP_SHARED) : nullptr;
  return std::unique_ptr<HostSum>(memory ? new HostSum(std::move(memory), rank, ranks) : nullptr);
}

HostSum::Slot& HostSum::slot_of(int rank) const {
  auto* const slots = reinterpret_cast<Slot*>(static_cast<Meetings*>(memory_.get()) + 1);
  return slots[round_ % 2 * ranks_ + rank];
}

void HostSum::sum(const at::Tensor& tensor, c10::function_ref<void()> all_reduce) {
  const size_t bytes = tensor.nbytes();
  if (is_given_up_ || bytes > kMostBytes || fork_depth_ != fork_depth()) {
    return all_reduce();
  }
  ++round_;
  Slot& own = slot_of(rank_);
  std::memcpy(own.data.data(), tensor.const_data_ptr(), bytes);
  own.bytes = bytes;
  own.round = round_;
  if (!meet() || !have_all_written(bytes)) {
    all_reduce();
  }
  if (!have_all_written(bytes)) {
    // The all-reduce has met that of another model, which its caller finds in the result.
    own.round = 0;
    is_given_up_ = true;
    return;
  }
  // Even after an all-reduce, so that the rounding does not depend on who was late.
  std::memcpy(tensor.mutable_data_ptr(), slot_of(0).data.data(), bytes);
  for (int rank = 1; rank < ranks_; ++rank) {
    tensor.add_(at::from_blob(slot_of(rank).data.data(), tensor.sizes(), tensor.options()));
  }
}

bool HostSum::meet() const {
  using Meeting = Meetings::Meeting;
  std::atomic<Meeting>& meeting = static_cast<Meetings*>(memory_.get())->of_round.at(round_ % 2);
  const auto round = static_cast<uint32_t>(round_);
  Meeting seen = meeting;
  Meeting next{};
  do {
    next = seen.round == round ? seen : Meeting{round, 0, 0};
    ++next.arrived;
  } while (!meeting.compare_exchange_weak(seen, next));

  const Deadline deadline = Clock::now() + kLongestMeeting;
  for (seen = next; seen.is_closed == 0 && seen.arrived < ranks_; seen = meeting) {
    if (Clock::now() >= deadline) {
      meeting.compare_exchange_strong(seen, {round, seen.arrived, 1});
    } else {
      std::this_thread::yield();
    }
  }
  return seen.is_closed == 0;
}

bool HostSum::have_all_written(size_t bytes) const {
  return std::ranges::all_of(std::views::iota(0, ranks_), [&](int rank) {
    return slot_of(rank).round == round_ && slot_of(rank).bytes == bytes;
  });
}

}  // namespace tensorcall::detail
