#pragma once

#include <optional>
#include <string>

namespace tensorcall {

/// The rank that a launcher gave this process: RANK, or mpirun's or Slurm's variable.
std::optional<int> rank_from_environment();

/// The world size that a launcher gave this process: WORLD_SIZE, or mpirun's or Slurm's variable.
std::optional<int> world_size_from_environment();

namespace detail {

// An empty variable counts as unset. A malformed one is a UsageError that names it.
std::optional<std::string> env_string(const char* name);
std::optional<int> env_int(const char* name);
std::optional<bool> env_flag(const char* name);

/// The file's first line that is not blank, trimmed. Throws a UsageError if there is none.
std::string read_token_file(const std::string& path);
/// TENSORCALL_TOKEN, or else the token in the file that TENSORCALL_TOKEN_FILE names.
std::optional<std::string> token_from_environment();

}  // namespace detail
}  // namespace tensorcall
