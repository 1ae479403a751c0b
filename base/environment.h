#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
std::optional<double> env_seconds(const char* name);

/// Strips the space, line ends and byte-order mark that editors leave around a value.
std::string trimmed(std::string_view text);

/// Throws a UsageError that says what a setting must be, and quotes what it is. Never pass a token,
/// since the error would show it.
[[noreturn]] void refuse_setting(const std::string& name, const std::string& allowed,
                                 const std::string& text);

/// Returns the index of the word that `text` spells, whatever its case, underscores and dashes.
size_t choose_word(const std::string& name, const std::string& text,
                   const std::vector<std::string>& words);

/// Returns the choice whose word the variable holds, or nothing if the variable is unset.
template <class T>
std::optional<T> env_choice(const char* name,
                            std::initializer_list<std::pair<const char*, T>> choices) {
  const auto text = env_string(name);
  if (!text) {
    return std::nullopt;
  }
  std::vector<std::string> words;
  for (const auto& choice : choices) {
    words.emplace_back(choice.first);
  }
  return choices.begin()[choose_word(name, *text, words)].second;
}

/// Returns the file's first line that is not blank, trimmed, or throws a UsageError.
std::string read_token_file(const std::string& path);
/// Returns TENSORCALL_TOKEN, or else the token in the file that TENSORCALL_TOKEN_FILE names.
std::optional<std::string> token_from_environment();
/// Returns the option if it is set, or else the environment's token, or else an empty string.
std::string resolve_token(const std::optional<std::string>& option);

/// Whether this process was started from the shell of an `srun --pty` step that has one task.
bool is_in_lone_slurm_shell();

}  // namespace detail
}  // namespace tensorcall
