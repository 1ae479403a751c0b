#include <cstring>
#include <utility>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {

std::shared_ptr<BorrowedMemory> BorrowedMemory::guard(Writer& out, Runtime& agent) {
  if (out.lent().empty()) {
    return nullptr;
  }
  auto memory = std::make_shared<BorrowedMemory>();
  memory->unowned_ = std::exchange(out.lent(), {});
  std::erase_if(memory->unowned_, owns_its_memory);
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
