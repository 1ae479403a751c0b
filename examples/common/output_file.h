#pragma once

#include <filesystem>
#include <string_view>

namespace examples {

/// Throws, naming the cause, if `write_atomically` could not write `path` now. Changes nothing.
void check_writable(const std::filesystem::path& path);

/// Whatever happens, `path` holds either all of `contents` or what it held before.
void write_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace examples
