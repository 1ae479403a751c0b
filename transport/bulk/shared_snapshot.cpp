#include <algorithm>
#include <atomic>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <tensorcall/transport/bulk/shared_snapshot.h>

namespace tensorcall::detail {
namespace {

constinit std::atomic<uint64_t> open_snapshots = 0;

/// Each takes a descriptor of its sender's, and most of those are left to others.
uint64_t most_snapshots() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<uint64_t>(limit.rlim_cur / 8, 128);
}

}  // namespace

SharedSnapshot::SharedSnapshot(SharedFile file, SharedFile::Mapping memory)
    : file_(std::move(file)), memory_(std::move(memory)) {
  ++open_snapshots;
}

SharedSnapshot::~SharedSnapshot() {
  --open_snapshots;
}

std::unique_ptr<SharedSnapshot> SharedSnapshot::create(size_t capacity) {
  auto file = open_snapshots < most_snapshots() ? SharedFile::create(capacity) : std::nullopt;
  auto memory = file && file->reserve() ? file->map(MAP_SHARED | MAP_POPULATE) : nullptr;
  if (!memory) {
    return nullptr;
  }
  return std::unique_ptr<SharedSnapshot>(new SharedSnapshot(std::move(*file), std::move(memory)));
}

std::optional<Blob> SharedSnapshot::map(const SharedFile::Address& address, size_t size) {
  const auto file = SharedFile::open(address);
  if (!file || file->size() < size || ::flock(file->descriptor(), LOCK_SH | LOCK_NB) != 0) {
    return std::nullopt;
  }
  SharedFile::Mapping memory = file->map(MAP_PRIVATE);
  if (!memory) {
    return std::nullopt;
  }
  void* const data = memory.get();
  return Blob::over(
      {data, new SharedFile::Mapping(std::move(memory)),
       [](void* mapping) { delete static_cast<SharedFile::Mapping*>(mapping); }, c10::kCPU},
      size);
}

bool SharedSnapshot::is_mapped_by_a_receiver() const {
  return ::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0 ||
         ::flock(file_.descriptor(), LOCK_UN) != 0;
}

}  // namespace tensorcall::detail
