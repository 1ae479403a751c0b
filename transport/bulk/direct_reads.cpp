#include <sys/uio.h>
#include <unistd.h>
#include <utility>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/text.h>
#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/control_kind.h>

namespace tensorcall::detail {
namespace {

// Beside the tensors there is room for the flags of the calls that borrow them.
constexpr uint64_t kMostOfferedBytes = (uint64_t{2} << 20U) + 32 * kIntactFlagBytes;
// One system call takes at most 1024 pieces.
constexpr size_t kMostBlobsInOffer = 1000;

struct ReadOffer {
  int32_t process;
  Manifest manifest;
  /// The address of each blob, and last that of the marker.
  std::vector<uint64_t> addresses;
  uint64_t marker;
};

}  // namespace

bool MemoryProbe::succeeds() const {
  // Without this, a CPU such as ARM's may read the marker before the tensors that it validates.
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

void DirectReads::allow(Rank rank) {
  Peer& peer = peers_[rank];
  const std::scoped_lock lock(peer.mutex);
  if (peer.marker == 0) {
    peer.marker = stable_hash(random_nonce()) | 1U;
  }
}

std::optional<Message> DirectReads::offer(Rank to, Message& message) {
  Peer& peer = peers_[to];
  const uint64_t bytes = message.total_bytes() - message.body.size();
  std::unique_lock lock(peer.mutex);
  if (peer.marker == 0 || message.body.size() > kMaxInlineTensorBytes ||
      message.blobs.size() > kMostBlobsInOffer || peer.bytes + bytes > kMostOfferedBytes) {
    return std::nullopt;
  }
  ReadOffer offer{::getpid(), take_manifest(message), {}, peer.marker};
  for (const Blob& blob : message.blobs) {
    offer.addresses.push_back(reinterpret_cast<uint64_t>(blob.data()));
  }
  offer.addresses.push_back(reinterpret_cast<uint64_t>(&peer.marker));
  const uint64_t serial = ++peer.serial;
  peer.bytes += bytes;
  peer.offered.emplace(serial, std::move(message));
  lock.unlock();
  return Message{make_header(ServiceId::Transport, ControlKind::ReadOffer, serial), pack(offer)};
}

Message DirectReads::read(Bytes bytes) const {
  auto offer = unpack<ReadOffer>(std::move(bytes));
  Message message =
      make_room(std::move(offer.manifest), *config_.buffers, config_.limits.max_message_bytes);
  std::vector<iovec> local;
  local.reserve(message.blobs.size());
  for (const Blob& blob : message.blobs) {
    local.push_back({blob.data(), blob.size});
  }
  if (local.size() + 1 != offer.addresses.size()) {
    Reader::fail("a direct read does not fit its manifest");
  }
  std::vector<iovec> remote = local;
  size_t size = 0;
  for (size_t i = 0; i < remote.size(); ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address in another process.
    remote[i].iov_base = reinterpret_cast<void*>(offer.addresses[i]);
    size += remote[i].iov_len;
  }
  const ssize_t copied = ::process_vm_readv(offer.process, local.data(), local.size(),
                                            remote.data(), remote.size(), 0);
  const MemoryProbe probe{offer.process,
                          offer.addresses.back(),
                          {reinterpret_cast<const char*>(&offer.marker), sizeof offer.marker}};
  if (std::cmp_not_equal(copied, size) || offer.marker == 0 || !probe.succeeds()) {
    throw_sender_gone();
  }
  return message;
}

void DirectReads::on_done(Rank from, uint64_t serial) {
  Peer& peer = peers_[from];
  std::unique_lock lock(peer.mutex);
  if (const auto offer = peer.offered.extract(serial)) {
    peer.bytes -= offer.mapped().total_bytes();
    lock.unlock();
  }
}

void DirectReads::drop(Rank rank) {
  Peer& peer = peers_[rank];
  std::unique_lock lock(peer.mutex);
  peer.marker = 0;
  publish_wipe();
  const auto withdrawn = std::exchange(peer.offered, {});
  lock.unlock();
}

void DirectReads::close() {
  peers_.for_each([this](Rank rank, Peer&) { drop(rank); });
}

}  // namespace tensorcall::detail
