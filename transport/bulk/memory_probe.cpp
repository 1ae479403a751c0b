#include <atomic>
#include <sys/uio.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/bulk/memory_probe.h>

namespace tensorcall::detail {

bool MemoryProbe::succeeds() const {
  // Without this, a CPU such as ARM's may read the marker before the tensors that it vouches for.
  std::atomic_thread_fence(std::memory_order_acquire);
  std::string found(expected.size(), '\0');
  const iovec local{found.data(), found.size()};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address in another process.
  const iovec remote{reinterpret_cast<void*>(address), found.size()};
  return ::process_vm_readv(process, &local, 1, &remote, 1, 0) > 0 && found == expected;
}

void publish_wipe() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void throw_sender_gone() {
  throw PeerLostError("it was gone before its tensors could be read");
}

}  // namespace tensorcall::detail
