#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <locale>
#include <sstream>
#include <system_error>
#include <unistd.h>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/system.h>

namespace tensorcall {
namespace {

struct LauncherVariables {
  const char* rank;
  const char* world_size;
  const char* evidence;  // Set only when this launcher started the process.
};

// A Slurm batch script has SLURM_PROCID too, but only a task of srun has a step's size.
constexpr std::array<LauncherVariables, 4> kLaunchers{{
    {"RANK", "WORLD_SIZE", nullptr},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", nullptr},
    {"PMI_RANK", "PMI_SIZE", nullptr},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS"},
}};

std::optional<int> first_launcher_value(const char* LauncherVariables::* variable) {
  for (const LauncherVariables& launcher : kLaunchers) {
    if (launcher.evidence != nullptr && !detail::env_string(launcher.evidence)) {
      continue;
    }
    if (const auto value = detail::env_int(launcher.*variable)) {
      return value;
    }
  }
  return std::nullopt;
}

/// The shell of `srun --pty bash` is task 0 of a step, and what is typed into it inherits that
/// rank. The tasks of a further srun inherit SLURM_PTY_PORT too, so that alone does not tell.
bool is_in_slurm_shell() {
  using detail::env_int;
  using detail::env_string;
  if (!env_string("SLURM_PTY_PORT") || env_string("RANK") || env_string("OMPI_COMM_WORLD_RANK")) {
    return false;
  }
  // srun may set PMI's variables as well. With another size, they are those of an mpiexec.
  const auto tasks = env_int("SLURM_STEP_NUM_TASKS");
  const auto task = env_int("SLURM_TASK_PID");
  if (first_launcher_value(&LauncherVariables::world_size) != tasks || task == ::getpid()) {
    return false;
  }
  // Unlike a script, an interactive shell has a terminal and gives each command a process group.
  return tasks == 1 || (task && ::getpgid(*task) != ::getpgrp() &&
                        detail::Descriptor(::open("/dev/tty", O_RDONLY | O_CLOEXEC)));
}

template <class Number>
std::optional<Number> number_in(const std::string& text) {
  Number value{};
  const char* end = text.data() + text.size();
  const char* begin = text.data() + (text.starts_with('+') ? 1 : 0);
  const auto [stop, status] = std::from_chars(begin, end, value);
  return status == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

/// std::tolower would obey the locale, and in a Turkish one INFO is not info.
std::string folded(const std::string& word) {
  std::string letters;
  for (const char letter : word) {
    if (letter != '_' && letter != '-') {
      letters += std::tolower(letter, std::locale::classic());
    }
  }
  return letters;
}

/// Turns text that starts with UTF-16's byte-order mark into UTF-8, and leaves any other alone.
std::string without_utf16(const std::string& bytes, const std::string& subject) {
  const bool is_big_endian = bytes.starts_with("\xfe\xff");
  if (!is_big_endian && !bytes.starts_with("\xff\xfe")) {
    return bytes;
  }
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(bytes[at]); };
  std::u16string units;
  for (size_t at = 2; at + 1 < bytes.size(); at += 2) {
    units += static_cast<char16_t>(is_big_endian ? byte(at) * 256 + byte(at + 1)
                                                 : byte(at + 1) * 256 + byte(at));
  }
  try {
    // A path is the standard library's one converter that is not deprecated.
    return std::filesystem::path(units).string();
  } catch (const std::system_error&) {
    throw UsageError(subject + " is not valid UTF-16; save it as UTF-8");
  }
}

}  // namespace

std::optional<int> rank_from_environment() {
  return is_in_slurm_shell() ? std::nullopt : first_launcher_value(&LauncherVariables::rank);
}

std::optional<int> world_size_from_environment() {
  return is_in_slurm_shell() ? std::nullopt : first_launcher_value(&LauncherVariables::world_size);
}

namespace detail {

bool is_in_lone_slurm_shell() {
  return is_in_slurm_shell() && env_int("SLURM_STEP_NUM_TASKS") == 1;
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  if (text.starts_with(kByteOrderMark)) {
    text.remove_prefix(kByteOrderMark.size());
  }
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpace) + 1));
}

void refuse_setting(const std::string& name, const std::string& allowed, const std::string& text) {
  throw UsageError(name + " must be " + allowed + ", not '" + printable(text) + "'");
}

size_t choose_word(const std::string& name, const std::string& text,
                   const std::vector<std::string>& words) {
  std::string allowed;
  for (size_t index = 0; index < words.size(); ++index) {
    // No word starts with a dash, and -1 must not pass for 1.
    if (folded(text) == folded(words[index]) && !text.starts_with('-')) {
      return index;
    }
    allowed += (index == 0 ? "" : index + 1 == words.size() ? " or " : ", ") + words[index];
  }
  refuse_setting(name, allowed, text);
}

std::optional<std::string> env_string(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one.
  std::string text = trimmed(value == nullptr ? "" : value);
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

std::optional<int> env_int(const char* name) {
  const auto text = env_string(name);
  const auto value = text ? number_in<int>(*text) : std::nullopt;
  if (text && !value) {
    refuse_setting(name, "an integer", *text);
  }
  return value;
}

std::optional<double> env_seconds(const char* name) {
  const auto text = env_string(name);
  const auto value = text ? number_in<double>(*text) : std::nullopt;
  if (text && !(value && *value >= 0 && *value < 1e9)) {
    refuse_setting(name, "a number of seconds, such as 10 or 0.5", *text);
  }
  return value;
}

std::optional<bool> env_flag(const char* name) {
  return env_choice<bool>(name, {{"1", true},
                                 {"true", true},
                                 {"yes", true},
                                 {"on", true},
                                 {"0", false},
                                 {"false", false},
                                 {"no", false},
                                 {"off", false}});
}

std::string read_token_file(const std::string& path) {
  const auto first_line = [](std::istream& in) {
    std::string line;
    while (line.empty() && std::getline(in, line)) {
      line = trimmed(line);
    }
    return line;
  };
  const std::string subject = "the token file " + printable(path);
  std::ifstream file(path);
  std::string token;
  // These bytes are never in UTF-8. They start UTF-16, which Windows PowerShell writes.
  if (const int first = file.peek(); first == 0xfe || first == 0xff) {
    std::istringstream lines(without_utf16({std::istreambuf_iterator<char>(file), {}}, subject));
    token = first_line(lines);
  } else {
    token = first_line(file);
  }
  if (!file.is_open() || file.bad()) {
    throw UsageError("cannot read " + subject + ": " + std::generic_category().message(errno));
  }
  if (token.empty()) {
    throw UsageError(subject + " is empty");
  }
  return token;
}

std::string resolve_token(const std::optional<std::string>& option) {
  return option ? trimmed(*option) : token_from_environment().value_or("");
}

std::optional<std::string> token_from_environment() {
  const auto path = env_string("TENSORCALL_TOKEN_FILE");
  if (auto token = env_string("TENSORCALL_TOKEN"); token || !path) {
    return token;
  }
  try {
    return read_token_file(*path);
  } catch (const UsageError& error) {
    throw UsageError(std::string("TENSORCALL_TOKEN_FILE: ") + error.what());
  }
}

}  // namespace detail
}  // namespace tensorcall
