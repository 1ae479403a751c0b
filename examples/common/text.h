#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace examples {

/// `fixed(2.46, 1)` is "2.5".
std::string fixed(double value, int decimals);

/// `trimmed(" a b\r")` is "a b".
std::string trimmed(const std::string& text);

/// `lower_case("MPI")` is "mpi".
std::string lower_case(std::string text);

/// `grouped(12345)` is "12,345".
std::string grouped(std::uint64_t value);

/// `counted(1, "step")` is "1 step", and `counted(1200, "step")` is "1,200 steps".
std::string counted(std::uint64_t count, const std::string& noun);

/// All of a file. The std::runtime_error gives the cause, and not the path.
std::string file_contents(const std::filesystem::path& path);

/// The text without a byte-order mark, and with "\n" in place of each "\r\n" or "\r".
std::string plain_text(std::string_view text);

}  // namespace examples
