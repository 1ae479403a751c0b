#include <fstream>
#include <sys/uio.h>
#include <system_error>
#include <unistd.h>
#include <utility>

#include <c10/util/thread_name.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/text.h>
#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/control_kind.h>

namespace tensorcall::detail {
namespace {

// Below this, waking a second thread costs what it saves.
constexpr uint64_t kLeastBytesToHalve = uint64_t{4} << 20U;
constexpr size_t kCopyThreads = 2;
// An offer of this many fits a frame.
constexpr size_t kMostPiecesInOffer = 4096;
// One system call takes at most 1024 pieces, and less than 2 GiB.
constexpr size_t kMostPiecesInCall = 1024;
constexpr size_t kMostBytesInCall = size_t{1} << 30U;

iovec in_other_process(uint64_t address, size_t size) {
  return {reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
}

/// Returns how much of a message's bulk its receiver has to copy.
uint64_t bytes_to_copy(const Message& message) {
  uint64_t bytes = bulk_bytes_of(message);
  for (const Blob& blob : message.blobs) {
    bytes -= BufferPool::shared_snapshot_of(blob) != nullptr ? blob.size : 0;
  }
  return bytes;
}

}  // namespace

struct ReadOffer {
  int32_t process;
  Manifest manifest;
  /// The address of each piece of the bulk.
  std::vector<uint64_t> addresses;
  uint64_t marker_address;
  uint64_t marker;
  bool is_direct;
  /// The blobs that are shared snapshots, by their index.
  std::map<uint64_t, SharedFile::Address> shared = {};
};

/// The reading of one offer. Two threads may `copy_range` at once.
struct DirectReads::Copy {
  /// Returns whether there is room to copy into.
  bool prepare(const TransportConfig& config) try {
    // In another PID namespace the number is that of a stranger, whose memory must be left alone.
    if (!config.same_host_shortcuts || (!peer.has_been_read && !finds_marker())) {
      return false;
    }
    peer.has_been_read = true;
    const PresentBlobs mapped = map_shared_snapshots();
    message = make_room(std::move(offer.manifest), *config.buffers, config.limits.max_message_bytes,
                        {}, mapped);
    pieces = bulk_of(message, kMostBytesInCall);
    for (BulkPiece& piece : pieces) {
      for (const auto& [index, blob] : mapped) {
        const uintptr_t offset =
            reinterpret_cast<uintptr_t>(piece.data) - reinterpret_cast<uintptr_t>(blob.data());
        piece.size = offset < blob.size ? 0 : piece.size;
      }
      size += piece.size;
    }
    return pieces.size() == offer.addresses.size();
  } catch (const std::exception&) {
    return false;  // The message comes again through a pipe, where the same error is reported.
  }

  /// A snapshot that cannot be mapped is copied like any other blob.
  PresentBlobs map_shared_snapshots() const {
    PresentBlobs mapped;
    for (const auto& [index, address] : offer.shared) {
      if (auto blob = SharedSnapshot::map(address, offer.manifest.blob_sizes.at(index))) {
        mapped.emplace(index, std::move(*blob));
      }
    }
    return mapped;
  }

  bool finds_marker() const {
    uint64_t found = 0;
    const iovec local{&found, sizeof found};
    const iovec remote = in_other_process(offer.marker_address, sizeof found);
    return ::process_vm_readv(offer.process, &local, 1, &remote, 1, 0) == sizeof found &&
           found != 0 && found == offer.marker;
  }

  /// The range counts the bytes of all pieces in a row.
  void copy_range(uint64_t begin, uint64_t end) {
    std::vector<iovec> local;
    std::vector<iovec> remote;
    size_t bytes = 0;
    const auto copy_listed = [&] {
      if (!local.empty() &&
          std::cmp_not_equal(bytes, ::process_vm_readv(offer.process, local.data(), local.size(),
                                                       remote.data(), remote.size(), 0))) {
        has_failed = true;
      }
      local.clear();
      remote.clear();
      bytes = 0;
    };
    for (uint64_t index = 0, start = 0; start < end; start += pieces[index++].size) {
      const BulkPiece& piece = pieces[index];
      const uint64_t first = std::max(begin, start) - start;
      const uint64_t last = std::min(end - start, piece.size);
      if (first < last && piece.data != nullptr) {
        if (local.size() == kMostPiecesInCall || bytes + last - first > kMostBytesInCall) {
          copy_listed();
        }
        local.push_back({piece.data + first, last - first});
        remote.push_back(in_other_process(offer.addresses[index] + first, last - first));
        bytes += last - first;
      }
    }
    copy_listed();
  }

  Outcome finish() {
    // Without this, a CPU such as ARM's may read the marker before the tensors that it validates.
    std::atomic_thread_fence(std::memory_order_acquire);
    return {has_failed || !finds_marker() ? std::nullopt : std::optional(std::move(message)),
            offer.is_direct ? TensorChannel::DirectRead : TensorChannel::Cma};
  }

  Peer& peer;
  ReadOffer offer;
  Done done;
  Message message = {};
  std::vector<BulkPiece> pieces = {};
  uint64_t size = 0;
  std::atomic<int> halves_left = 2;
  std::atomic<bool> has_failed = false;
};

bool host_restricts_tracing() {
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  return scope != 0;
}

void DirectReads::allow(Rank rank) {
  const uint64_t marker = stable_hash(random_nonce()) | 1U;
  Peer& peer = peers_[rank];
  const std::scoped_lock lock(peer.mutex);
  peer.marker = marker;
  peer.is_allowed = true;
}

bool DirectReads::is_allowed(Rank rank) {
  Peer& peer = peers_[rank];
  const std::scoped_lock lock(peer.mutex);
  return peer.is_allowed;
}

bool DirectReads::forbid(Rank rank) {
  Peer& peer = peers_[rank];
  const std::scoped_lock lock(peer.mutex);
  return std::exchange(peer.is_allowed, false);
}

std::optional<Message> DirectReads::offer(Rank to, uint64_t serial, Message& message) {
  Peer& peer = peers_[to];
  const std::scoped_lock lock(peer.mutex);
  if (!peer.is_allowed) {
    return std::nullopt;
  }
  // Moving the message leaves its bulk in place.
  const std::vector<BulkPiece> pieces = bulk_of(message, kMostBytesInCall);
  if (pieces.size() > kMostPiecesInOffer) {
    return std::nullopt;
  }
  const uint64_t bytes = bytes_to_copy(message);
  const bool is_direct = peer.direct_bytes + bytes <= kMostPromptBulkBytes;
  ReadOffer offer{::getpid(),  take_manifest(message),
                  {},          reinterpret_cast<uint64_t>(&peer.marker),
                  peer.marker, is_direct};
  for (const BulkPiece& piece : pieces) {
    offer.addresses.push_back(reinterpret_cast<uint64_t>(piece.data));
  }
  for (size_t index = 0; index < message.blobs.size(); ++index) {
    if (const SharedSnapshot* shared = BufferPool::shared_snapshot_of(message.blobs[index])) {
      offer.shared.emplace(index, shared->address());
    }
  }
  Message result = control_message(ControlKind::ReadOffer, offer, serial);
  result.header.lane = message.header.lane;
  if (offer.manifest.large_body_size == 0) {
    message.body = std::move(offer.manifest.small_body);  // A refusal needs it again.
  }
  peer.direct_bytes += is_direct ? bytes : 0;
  peer.offered.emplace(serial, Outcome{std::move(message),
                                       is_direct ? TensorChannel::DirectRead : TensorChannel::Cma});
  return result;
}

DirectReads::Outcome DirectReads::take_back(Rank from, uint64_t serial) {
  Peer& peer = peers_[from];
  const std::scoped_lock lock(peer.mutex);
  auto offer = peer.offered.extract(serial);
  if (!offer) {
    Reader::fail("it answers an offer that was never made");
  }
  if (offer.mapped().channel == TensorChannel::DirectRead) {
    peer.direct_bytes -= bytes_to_copy(*offer.mapped().message);
  }
  return std::move(offer.mapped());
}

void DirectReads::read(Rank from, Bytes offer, Done done) {
  const std::shared_ptr<Copy> copy(
      new Copy{peers_[from], unpack<ReadOffer>(std::move(offer)), std::move(done)});
  if (!copy->offer.is_direct && start_threads()) {
    queue([this, copy] { copy_in_background(copy, copy->prepare(config_)); }, /*is_urgent=*/false);
    return;
  }
  if (!copy->prepare(config_)) {
    copy->has_failed = true;
  } else if (copy->size > kMostPromptBulkBytes && start_threads()) {  // A snapshot was not mapped.
    queue([this, copy] { copy_in_background(copy, /*has_room=*/true); }, /*is_urgent=*/false);
    return;
  } else {
    copy->copy_range(0, copy->size);
  }
  copy->done(copy->finish());
}

void DirectReads::copy_in_background(const std::shared_ptr<Copy>& copy, bool has_room) {
  const auto finish = [this, copy] {
    post_([copy, outcome = copy->finish()]() mutable { copy->done(std::move(outcome)); });
  };
  if (!has_room) {
    copy->has_failed = true;
  } else if (copy->size < kLeastBytesToHalve) {
    copy->copy_range(0, copy->size);
  } else {
    // The last bytes may be the flag of a call that borrows, which must be read after all others.
    const uint64_t end = copy->size - kIntactFlagBytes;
    const auto copy_half = [copy, end, finish](uint64_t from, uint64_t to) {
      copy->copy_range(from, to);
      if (--copy->halves_left == 0) {
        copy->copy_range(end, copy->size);
        finish();
      }
    };
    queue([=] { copy_half(end / 2, end); }, /*is_urgent=*/true);
    copy_half(0, end / 2);
    return;
  }
  finish();
}

bool DirectReads::start_threads() {
  try {
    while (threads_.size() < kCopyThreads) {
      threads_.emplace_back([this] { run_jobs(); });
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer are only slower.
  }
  return !threads_.empty();
}

void DirectReads::queue(std::function<void()> job, bool is_urgent) {
  {
    const std::scoped_lock lock(jobs_mutex_);
    jobs_.insert(is_urgent ? jobs_.begin() : jobs_.end(), std::move(job));
  }
  jobs_changed_.notify_one();
}

void DirectReads::run_jobs() {
  c10::setThreadName("tensorcall-read");
  while (true) {
    std::unique_lock lock(jobs_mutex_);
    jobs_changed_.wait(lock, [this] { return is_closed_ || !jobs_.empty(); });
    if (is_closed_) {
      return;
    }
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

void DirectReads::drop(Rank rank) {
  Peer& peer = peers_[rank];
  std::unique_lock lock(peer.mutex);
  peer.is_allowed = false;
  peer.marker = 0;
  // A peer that sees any later change to this process's memory must see the wipe too.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const auto withdrawn = std::exchange(peer.offered, {});
  lock.unlock();
}

void DirectReads::close() {
  peers_.for_each([this](Rank rank, Peer&) { drop(rank); });
  {
    const std::scoped_lock lock(jobs_mutex_);
    is_closed_ = true;
  }
  jobs_changed_.notify_all();
  for (std::thread& thread : std::exchange(threads_, {})) {
    thread.join();
  }
  jobs_.clear();
}

}  // namespace tensorcall::detail
