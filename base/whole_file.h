#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include <tensorcall/base/system.h>

// All of this takes regular files only. Its std::runtime_error names the cause, not the path.

namespace tensorcall::detail {

/// An open file. It stays the same if a writer renames another over it, and threads may share it.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  /// The size at the time of opening.
  uint64_t size() const { return size_; }
  /// Fills all of `bytes`, or throws.
  void read(uint64_t offset, std::span<char> bytes) const;

 private:
  Descriptor file_;
  uint64_t size_;
};

/// A new file beside the one that it is to replace, so that neither a crash nor a full disk leaves
/// a part of it at `path`. It is removed unless it is committed. A link is followed, and a file
/// that is replaced keeps its permissions.
class TemporaryFile {
 public:
  explicit TemporaryFile(const std::filesystem::path& path);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  /// Removes the drafts of the same file that killed processes have left. It lists the whole
  /// folder, which is worth its cost only for a large file.
  void remove_abandoned() const;

  void write(uint64_t offset, std::string_view bytes) const;
  /// Syncs the draft, and renames it.
  void commit() const;

 private:
  const std::filesystem::path target_;
  const std::filesystem::path path_;
  const Descriptor file_;
};

std::string read_whole_file(const std::filesystem::path& path);

/// Writes `contents` through a TemporaryFile.
void replace_whole_file(const std::filesystem::path& path, std::string_view contents);
/// Throws if `replace_whole_file` would fail before its first byte. It changes nothing.
void check_replaceable(const std::filesystem::path& path);

}  // namespace tensorcall::detail
