#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// Guards a request whose tensors are sent straight from the caller's memory.
///
/// A call can time out or be cancelled while a transport still reads those tensors, and its caller
/// may then change them. So the request ends with a flag, which is read from here after them. The
/// flag is cleared before the call fails, and a callee that finds it cleared does not run the call.
/// The caller may also resize them, which would free their memory. So the request refers to that
/// through storages of its own, which take a share in it before the call fails.
///
/// Any thread may call any method but `keep`.
class BorrowedMemory {
 public:
  /// Adds the flag to the message. Returns null, and adds nothing, if no tensor has been lent.
  static std::shared_ptr<BorrowedMemory> guard(Writer& out, Runtime& agent);
  /// Tells the callee whether the tensors before this flag arrived as they were at the call.
  static bool is_intact(const Blob& flag);

  void revoke() { flag_ = 0; }
  /// Takes the share in the memory. Only the thread that fails the call calls this, before the
  /// caller hears.
  void keep();
  /// The future is done once no transport can read the tensors. It is null if they all keep their
  /// memory alive. Otherwise the caller could free that, and must not hear of a timeout before.
  const FuturePtr& released() const { return released_; }

 private:
  static void on_message_freed(void* context);

  std::atomic<uint64_t> flag_ = UINT64_MAX;
  FuturePtr released_;
  /// The request's own storages, for the tensors that could be resized.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> aliases_;
  /// These have a user's deleters, so they are kept from dying on a transport's thread.
  std::vector<c10::Storage> unowned_;
  std::weak_ptr<Runtime> agent_;
};

}  // namespace tensorcall::detail
