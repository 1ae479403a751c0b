#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// All take regular files only, and throw a std::runtime_error with the cause alone.

namespace tensorcall::detail {

std::string read_whole_file(const std::filesystem::path& path);

/// Writes beside the file, syncs and renames, so that neither a crash nor a full disk leaves a part
/// of `contents` in it. A link is followed, and a file that is replaced keeps its permissions.
void replace_whole_file(const std::filesystem::path& path, std::string_view contents);
/// Throws if that would fail before its first byte. Changes nothing.
void check_replaceable(const std::filesystem::path& path);

}  // namespace tensorcall::detail
