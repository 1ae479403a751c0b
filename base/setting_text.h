#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tensorcall/base/environment.h>

// The reading of settings as people type them, in any locale. environment.cpp defines these too.

namespace tensorcall::detail {

/// The text without the space, line ends and byte-order mark that editors leave around a value.
std::string trimmed(std::string_view text);

/// Throws a UsageError that says what a setting must be, and quotes what it is. A token must never
/// come here.
[[noreturn]] void refuse_setting(const std::string& name, const std::string& allowed,
                                 const std::string& text);

/// The index of the word that `text` spells, whatever its case, underscores and dashes.
size_t choose_word(const std::string& name, const std::string& text,
                   const std::vector<std::string>& words);

/// The value of the word that a variable holds.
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

std::optional<double> env_seconds(const char* name);

/// The option if it is set, or else the environment's token. It is empty if there is none.
std::string resolve_token(const std::optional<std::string>& option);

/// Whether this process was started from the shell of an `srun --pty` step that has one task.
bool is_in_lone_slurm_shell();

}  // namespace tensorcall::detail
