#pragma once

#include <cstddef>
#include <cstdint>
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

  /// Both return nothing where the system does not allow it. The file must have `least_size`.
  static std::optional<SharedFile> create(size_t size);
  static std::optional<SharedFile> open(const Address& address, size_t least_size);

  const Address& address() const { return address_; }
  int descriptor() const { return descriptor_.get(); }

 private:
  SharedFile(Descriptor descriptor, Address address)
      : descriptor_(std::move(descriptor)), address_(std::move(address)) {}

  Descriptor descriptor_;
  Address address_;
};

}  // namespace tensorcall::detail
