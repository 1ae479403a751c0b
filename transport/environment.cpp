#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include <tensorcall/transport/environment.h>
#include <tensorcall/wire/error.h>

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

}  // namespace

std::optional<int> rank_from_environment() {
  return first_launcher_value(&LauncherVariables::rank);
}

std::optional<int> world_size_from_environment() {
  return first_launcher_value(&LauncherVariables::world_size);
}

namespace detail {

std::optional<std::string> env_string(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one.
  if (value == nullptr || *value == '\0') {
    return std::nullopt;
  }
  return value;
}

std::optional<int> env_int(const char* name) {
  const auto text = env_string(name);
  if (!text) {
    return std::nullopt;
  }
  int value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, status] = std::from_chars(text->data(), end, value);
  if (status != std::errc() || stop != end) {
    throw UsageError(std::string(name) + " must be an integer, not '" + *text + "'");
  }
  return value;
}

std::optional<bool> env_flag(const char* name) {
  const auto text = env_string(name);
  if (!text) {
    return std::nullopt;
  }
  if (*text == "1" || *text == "true" || *text == "on") {
    return true;
  }
  if (*text == "0" || *text == "false" || *text == "off") {
    return false;
  }
  throw UsageError(std::string(name) + " must be 0 or 1, not '" + *text + "'");
}

std::string read_token_file(const std::string& path) {
  std::ifstream file(path);
  std::string token;
  if (!file || std::getline(file >> std::ws, token).bad()) {
    throw UsageError("cannot read the token file " + path + ": " +
                     std::generic_category().message(errno));
  }
  token.erase(token.find_last_not_of(" \t\r") + 1);
  if (token.empty()) {
    throw UsageError("the token file " + path + " is empty");
  }
  return token;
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
