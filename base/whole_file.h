#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// These functions take regular files only. Their std::runtime_error names the cause, not the path.

namespace tensorcall::detail {

std::string read_whole_file(const std::filesystem::path& path);

/// Writes beside the file, syncs and renames, so that neither a crash nor a full disk leaves a part
/// of `contents` in it. A link is followed, and a file that is replaced keeps its permissions.
void replace_whole_file(const std::filesystem::path& path, std::string_view contents);
/// Throws if `replace_whole_file` would fail before its first byte. It changes nothing.
void check_replaceable(const std::filesystem::path& path);

}  // namespace tensorcall::detail
