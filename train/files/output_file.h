#pragma once

#include <filesystem>
#include <string_view>

// For what a job saves itself, such as a trained policy. Both throw an Error that names the file
// and the cause.

namespace tensorcall {

/// Throws if `write_atomically` could not write `path` now, and changes nothing. Call it before the
/// training whose result is to go there.
void check_writable(const std::filesystem::path& path);

/// Whatever happens, `path` holds either all of `contents` or what it held before, as with a
/// checkpoint.
void write_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace tensorcall
