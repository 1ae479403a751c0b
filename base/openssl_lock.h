#pragma once

#include <mutex>

// OpenSSL takes global locks, which a forked child would inherit from a thread that it does not
// have. It does so to look up an algorithm, and when a thread first uses it or ends.

namespace tensorcall::detail {

/// Has OpenSSL make this thread's state now, and free it when the thread ends, both with `fork`
/// locked out. That is enough for a call that only encrypts, decrypts or hashes.
void prepare_thread_for_openssl();

/// Prepares the thread and locks `fork` out. Hold the result around any other call of OpenSSL.
[[nodiscard]] std::unique_lock<std::mutex> lock_for_openssl();

}  // namespace tensorcall::detail
