#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <tensorcall/base/system.h>

namespace tensorcall::detail {

/// Memory that processes of one user on one host can map. It has no name in any file system, so it
/// takes no room in /dev/shm, and goes with the last process that has it open or mapped. It cannot
/// shrink, which would kill whoever touched it.
class SharedFile {
 public:
  /// Where another process finds the file, for as long as its creator has it open.
  struct Address {
    int32_t process = 0;
    int32_t descriptor = 0;
    std::string name;
  };

  struct Unmap {
    size_t size;
    void operator()(void* memory) const;
  };
  /// A mapping keeps the memory, and needs the descriptor no longer.
  using Mapping = std::unique_ptr<void, Unmap>;

  /// Both return nothing where the system does not allow it.
  static std::optional<SharedFile> create(size_t size);
  static std::optional<SharedFile> open(const Address& address);

  /// Takes all of the file's pages now, and returns whether it could. A page that cannot be had at
  /// its first touch kills the process.
  bool reserve() const;
  /// Maps the whole file for reading and writing, with mmap's flags. Returns null if that fails.
  Mapping map(int flags) const;

  const Address& address() const { return address_; }
  int descriptor() const { return descriptor_.get(); }
  size_t size() const { return size_; }

 private:
  SharedFile(Descriptor descriptor, Address address, size_t size)
      : descriptor_(std::move(descriptor)), address_(std::move(address)), size_(size) {}

  Descriptor descriptor_;
  Address address_;
  size_t size_;
};

}  // namespace tensorcall::detail
