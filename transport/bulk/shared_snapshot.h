#pragma once

#include <memory>
#include <optional>

#include <tensorcall/transport/shared_file.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Memory for the one copy of a tensor that several workers on this host are sent. Each maps it
/// copy-on-write, so to each it is a value of its own.
///
/// A page that a receiver has not written still shows the file, so the sender must not fill that
/// again while anybody has it mapped. No message says when that is over. A receiver takes a shared
/// lock on the file, which the kernel keeps until the mapping has gone from that process and from
/// all its forked children, whether they free it or die.
class SharedSnapshot {
 public:
  /// Returns null if the system refuses, or this process has too many of them.
  static std::unique_ptr<SharedSnapshot> create(size_t capacity);
  /// Returns the first `size` bytes of another process's snapshot, or nothing if the system
  /// refuses.
  static std::optional<Blob> map(const SharedFile::Address& address, size_t size);

  SharedSnapshot(const SharedSnapshot&) = delete;
  SharedSnapshot& operator=(const SharedSnapshot&) = delete;
  /// The receivers keep what they have mapped.
  ~SharedSnapshot();

  void* data() const { return memory_.get(); }
  const SharedFile::Address& address() const { return file_.address(); }
  bool is_mapped_by_a_receiver() const;

 private:
  SharedSnapshot(SharedFile file, SharedFile::Mapping memory);

  const SharedFile file_;
  const SharedFile::Mapping memory_;
};

}  // namespace tensorcall::detail
