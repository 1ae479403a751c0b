#include <algorithm>
#include <cstring>
#include <utility>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/shared_ownership.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

/// The context of a request's own storage over lent memory.
struct Loan {
  static void end(void* loan) { delete static_cast<Loan*>(loan); }

  c10::Storage lender;
  std::shared_ptr<void> share = nullptr;
};

}  // namespace

std::shared_ptr<BorrowedMemory> BorrowedMemory::guard(Writer& out, Runtime& agent) {
  std::vector<Blob>& blobs = out.message().blobs;
  if (std::ranges::none_of(blobs, &Blob::is_lent)) {
    return nullptr;
  }
  auto memory = std::make_shared<BorrowedMemory>();
  for (Blob& blob : blobs) {
    if (blob.is_lent && !owns_its_memory(blob.storage)) {
      memory->unowned_.push_back(blob.storage);
    } else if (blob.is_lent && blob.storage.allocator() != nullptr) {  // Shared memory has none.
      c10::DataPtr lent(blob.storage.data_ptr().get(), new Loan{blob.storage}, &Loan::end,
                        c10::kCPU);
      blob.storage = Blob::over(std::move(lent), blob.storage.nbytes()).storage;
      memory->aliases_.push_back(blob.storage.getWeakStorageImpl());
    }
  }
  if (!memory->unowned_.empty()) {
    memory->released_ = std::make_shared<FutureState>();
    memory->agent_ = agent.weak_from_this();
  }

  static_assert(sizeof flag_ == kIntactFlagBytes);
  c10::DataPtr flag(&memory->flag_, new std::shared_ptr(memory), &on_message_freed, c10::kCPU);
  out.write_blob({.storage = {c10::Storage::use_byte_size_t(), kIntactFlagBytes, std::move(flag)},
                  .size = kIntactFlagBytes,
                  .may_change = false});
  return memory;
}

void BorrowedMemory::keep() {
  for (const auto& weak : aliases_) {
    if (const c10::Storage alias = weak.lock()) {
      Loan& loan = *alias.data_ptr().cast_context<Loan>(&Loan::end);
      loan.share = share_ownership(loan.lender);
    }
  }
}

void BorrowedMemory::on_message_freed(void* context) {
  const std::unique_ptr<std::shared_ptr<BorrowedMemory>> memory(
      static_cast<std::shared_ptr<BorrowedMemory>*>(context));
  if (const auto agent = (*memory)->agent_.lock()) {
    agent->pool().submit([self = *memory, agent] {
      self->unowned_.clear();
      self->released_->set_value({});
    });
  }
}

bool BorrowedMemory::is_intact(const Blob& flag) {
  // A message that has lost its blobs fails with a better error when its tensors are read.
  if (flag.size != kIntactFlagBytes || flag.is_on_device()) {
    return true;
  }
  // Two pipes may each have carried a half of it, so every bit counts.
  uint64_t bits = 0;
  std::memcpy(&bits, flag.data(), sizeof bits);
  return bits == UINT64_MAX;
}

}  // namespace tensorcall::detail
