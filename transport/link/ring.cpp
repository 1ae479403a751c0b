#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <sys/mman.h>
#include <tuple>

#include <tensorcall/base/fork.h>
#include <tensorcall/transport/link/ring.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kRingBytes = size_t{128} << 10U;
constexpr size_t kCacheLineBytes = 64;

bool take_flag(std::atomic<uint32_t>& flag) {
  return flag.load() != 0 && flag.exchange(0) != 0;
}

}  // namespace

// Each side stores its counter and then loads the other's flag, or stores its flag and then loads
// the other's counter. Sequential consistency lets at least one of them see the other.
struct Ring::Direction {
  alignas(kCacheLineBytes) std::atomic<uint64_t> written;
  std::atomic<uint32_t> reader_sleeps;
  alignas(kCacheLineBytes) std::atomic<uint64_t> read;
  std::atomic<uint32_t> writer_waits;
  alignas(kCacheLineBytes) std::array<char, kRingBytes> data;
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not be shared");

struct Ring::Memory {
  /// The creator writes the first.
  std::array<Direction, 2> from;
};

Ring::Ring(SharedFile::Mapping memory, bool is_creator)
    : mapping_(std::move(memory)),
      fork_depth_(fork_depth()),
      out_(static_cast<Memory*>(mapping_.get())->from.at(is_creator ? 0 : 1)),
      in_(static_cast<Memory*>(mapping_.get())->from.at(is_creator ? 1 : 0)) {}

Ring::~Ring() {
  if (fork_depth_ != fork_depth()) {  // In a child, the address may have been given to another.
    std::ignore = mapping_.release();
  }
}

std::unique_ptr<Ring> Ring::map(const SharedFile& file, bool is_creator) {
  const auto lock = lock_out_fork();
  auto memory = file.size() == sizeof(Memory) ? file.map(MAP_SHARED) : nullptr;
  if (!memory) {
    return nullptr;
  }
  ::madvise(memory.get(), sizeof(Memory), MADV_DONTFORK);
  return std::unique_ptr<Ring>(new Ring(std::move(memory), is_creator));
}

std::unique_ptr<Ring> Ring::create() {
  auto file = SharedFile::create(sizeof(Memory));
  auto ring = file ? map(*file, true) : nullptr;
  if (ring) {
    ring->in_.reader_sleeps = ring->out_.reader_sleeps = 1;
    ring->file_ = std::move(file);
  }
  return ring;
}

std::unique_ptr<Ring> Ring::open(const Address& address) {
  const auto file = SharedFile::open(address);
  return file ? map(*file, false) : nullptr;
}

size_t Ring::room(size_t wanted) {
  const auto left = [this] { return kRingBytes - std::min(written_ - known_read_, kRingBytes); };
  if (left() < wanted) {
    known_read_ = out_.read.load();
  }
  return left();
}

void Ring::put(std::string_view bytes) {
  const size_t start = written_ % kRingBytes;
  const size_t first = std::min(bytes.size(), kRingBytes - start);
  std::memcpy(out_.data.data() + start, bytes.data(), first);
  std::memcpy(out_.data.data(), bytes.data() + first, bytes.size() - first);
  written_ += bytes.size();
}

bool Ring::write_whole(std::initializer_list<std::string_view> parts) {
  size_t size = 0;
  for (const std::string_view part : parts) {
    size += part.size();
  }
  if (room(size) < size) {
    return false;
  }
  for (const std::string_view part : parts) {
    put(part);
  }
  out_.written = written_;
  return true;
}

size_t Ring::write_some(std::string_view bytes) {
  if (room(bytes.size()) == 0) {
    out_.writer_waits = 1;
  }
  bytes = bytes.substr(0, room(bytes.size()));
  put(bytes);
  out_.written = written_;
  return bytes.size();
}

bool Ring::reader_needs_waking() {
  return take_flag(out_.reader_sleeps);
}

bool Ring::has_data() const {
  // So a message's bytes come from the writer's core along with the counter, and not after it.
  __builtin_prefetch(&in_.data[read_ % kRingBytes]);
  __builtin_prefetch(&in_.data[(read_ + kCacheLineBytes) % kRingBytes]);
  return in_.written.load() != read_;
}

size_t Ring::read_some(std::span<char> room) {
  const uint64_t available = in_.written.load() - read_;
  if (available > kRingBytes) {
    Reader::fail("the shared memory is corrupt");
  }
  const size_t size = std::min<size_t>(available, room.size());
  const size_t start = read_ % kRingBytes;
  const size_t first = std::min(size, kRingBytes - start);
  std::memcpy(room.data(), in_.data.data() + start, first);
  std::memcpy(room.data() + first, in_.data.data(), size - first);
  read_ += size;
  in_.read = read_;
  return size;
}

bool Ring::writer_needs_waking() {
  return take_flag(in_.writer_waits);
}

void Ring::ask_for_waking(bool wanted) {
  if (wanted) {
    in_.reader_sleeps = 1;
  } else {
    take_flag(in_.reader_sleeps);
  }
}

}  // namespace tensorcall::detail
