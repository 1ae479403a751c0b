#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <tensorcall/transport/shared_file.h>

namespace tensorcall::detail {

/// A stream of bytes each way between two processes, through memory that they share.
///
/// The memory has no name, so it goes with the last of the two. No forked child has it. Bytes count
/// as written only once they are all there, so a writer may die at any point. The other side's
/// counters are checked before use.
///
/// It wakes nobody: where a method says so, its caller must, by other means. One thread at a time
/// may write, and one may read.
class Ring {
 public:
  using Address = SharedFile::Address;

  /// Both return null where the system does not allow it.
  static std::unique_ptr<Ring> create();
  static std::unique_ptr<Ring> open(const Address& address);

  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  /// Only a ring from `create` has an address, which is valid until `withdraw_address`.
  const Address& address() const { return file_->address(); }
  void withdraw_address() { file_.reset(); }

  /// Writes all the parts, or returns false and writes nothing.
  bool write_whole(std::initializer_list<std::string_view> parts);
  /// Returns how much there was room for. After 0, the reader reports when it has made some.
  size_t write_some(std::string_view bytes);
  /// Call this after a write. It returns whether the caller must wake the other side.
  bool reader_needs_waking();

  bool has_data() const;
  size_t read_some(std::span<char> room);
  /// Call this after a read. It returns whether the caller must wake the other side.
  bool writer_needs_waking();
  /// Says whether the next write has to wake this side. Look at `has_data` after asking for it.
  void ask_for_waking(bool wanted);

 private:
  struct Direction;
  struct Memory;

  Ring(SharedFile::Mapping memory, bool is_creator);
  static std::unique_ptr<Ring> map(const SharedFile& file, bool is_creator);
  size_t room(size_t wanted);
  void put(std::string_view bytes);

  SharedFile::Mapping mapping_;
  uint64_t fork_depth_;
  Direction& out_;
  Direction& in_;
  std::optional<SharedFile> file_;

  // The writing thread owns the first two counters, and the reading thread the third.
  uint64_t written_ = 0;
  uint64_t known_read_ = 0;
  uint64_t read_ = 0;
};

}  // namespace tensorcall::detail
