#include <algorithm>
#include <atomic>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <c10/core/CPUAllocator.h>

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

/// A receiver's view of a snapshot.
struct PrivateMapping {
  PrivateMapping(const SharedFile& file, size_t bytes)
      : data(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, file.descriptor(), 0)),
        size(bytes) {}
  PrivateMapping(const PrivateMapping&) = delete;
  PrivateMapping& operator=(const PrivateMapping&) = delete;
  ~PrivateMapping() {
    if (data != MAP_FAILED) {
      ::munmap(data, size);
    }
  }

  void* const data;
  const size_t size;
};

}  // namespace

SharedSnapshot::SharedSnapshot(SharedFile file, void* data, size_t capacity)
    : file_(std::move(file)), data_(data), capacity_(capacity) {
  ++open_snapshots;
}

SharedSnapshot::~SharedSnapshot() {
  ::munmap(data_, capacity_);
  --open_snapshots;
}

std::unique_ptr<SharedSnapshot> SharedSnapshot::create(size_t capacity) {
  auto file = open_snapshots < most_snapshots() ? SharedFile::create(capacity) : std::nullopt;
  // A page that could not be had at its first touch would kill the process.
  if (!file || ::fallocate(file->descriptor(), 0, 0, static_cast<off_t>(capacity)) != 0) {
    return nullptr;
  }
  void* const data = ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                            file->descriptor(), 0);
  if (data == MAP_FAILED) {
    return nullptr;
  }
  return std::unique_ptr<SharedSnapshot>(new SharedSnapshot(std::move(*file), data, capacity));
}

std::optional<Blob> SharedSnapshot::map(const SharedFile::Address& address, size_t size) {
  const auto file = SharedFile::open(address, size);
  if (!file || ::flock(file->descriptor(), LOCK_SH | LOCK_NB) != 0) {
    return std::nullopt;
  }
  auto mapping = std::make_unique<PrivateMapping>(*file, size);
  void* const data = mapping->data;
  if (data == MAP_FAILED) {
    return std::nullopt;
  }
  c10::DataPtr pointer(
      data, mapping.release(), [](void* context) { delete static_cast<PrivateMapping*>(context); },
      c10::kCPU);
  return Blob{c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(pointer),
                           c10::GetCPUAllocator(), /*resizable=*/true),
              0, size};
}

bool SharedSnapshot::is_mapped_by_a_receiver() const {
  return ::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0 ||
         ::flock(file_.descriptor(), LOCK_UN) != 0;
}

}  // namespace tensorcall::detail
