#include <openssl/crypto.h>
#include <openssl/err.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/base/openssl_lock.h>

namespace tensorcall::detail {
namespace {

/// The C library destroys this before OpenSSL's own thread-local data, which then is empty.
struct OpenSslThreadState {
  OpenSslThreadState() {
    const auto lock = lock_out_fork();
    ERR_peek_error();  // This makes the thread's queue of errors, which registers the thread.
  }
  OpenSslThreadState(const OpenSslThreadState&) = delete;
  OpenSslThreadState& operator=(const OpenSslThreadState&) = delete;
  ~OpenSslThreadState() {
    const auto lock = lock_out_fork();
    OPENSSL_thread_stop();
  }
};

}  // namespace

void prepare_thread_for_openssl() {
  static thread_local const OpenSslThreadState state;
}

std::unique_lock<std::mutex> lock_for_openssl() {
  prepare_thread_for_openssl();
  return lock_out_fork();
}

}  // namespace tensorcall::detail
