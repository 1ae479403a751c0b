// What the tools' main functions have in common.
#pragma once

#include <algorithm>
#include <charconv>
#include <chrono>
#include <exception>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <CLI/CLI.hpp>

#include <tensorcall/base/error.h>

namespace tools {

inline constexpr int kErrorExitCode = 2;

/// Adds a flag for an integer. CLI11's own conversion reads "010" as octal.
template <class Target>
CLI::Option* add_integer(CLI::App& app, const std::string& names, Target& value,
                         const std::string& help) {
  const auto store = [&value, name = names.substr(0, names.find(','))](const std::string& text) {
    int number = 0;
    const char* end = text.data() + text.size();
    if (const auto read = std::from_chars(text.data(), end, number);
        read.ec != std::errc() || read.ptr != end) {
      throw std::invalid_argument(name + " must be an integer, not '" + text + "'");
    }
    value = number;
  };
  return app.add_option_function<std::string>(names, store, help)->type_name("INT");
}

/// Adds a flag for a time of up to a day. CLI11's own range check lets "nan" through.
template <class Duration>
void add_seconds(CLI::App& app, const std::string& names, Duration& value,
                 const std::string& help) {
  const auto store = [&value, name = names.substr(0, names.find(','))](const std::string& text) {
    double seconds = 0;
    const char* end = text.data() + text.size();
    if (const auto read = std::from_chars(text.data(), end, seconds);
        read.ec != std::errc() || read.ptr != end || !(seconds >= 0 && seconds <= 86400)) {
      throw std::invalid_argument(name + " must be a number of seconds from 0 to 86400, not '" +
                                  text + "'");
    }
    value = std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  };
  app.add_option_function<std::string>(names, store, help)->type_name("SECONDS");
}

/// Reads the arguments without the space or line end that a script may have left around each.
/// Returns the exit code, if there is nothing more to do.
inline std::optional<int> parse(CLI::App& app, int argc, char** argv) {
  std::vector<std::string> last_first;
  for (int index = argc - 1; index > 0; --index) {
    const std::string_view argument = argv[index];
    const size_t begin = std::min(argument.find_first_not_of(" \t\r\n"), argument.size());
    last_first.emplace_back(
        argument.substr(begin, argument.find_last_not_of(" \t\r\n") + 1 - begin));
  }
  try {
    app.parse(last_first);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kErrorExitCode;
  }
}

/// It leaves out the flag's value, which may be a secret.
[[noreturn]] inline void refuse_flag(const std::string& argument) {
  const std::string flag = argument.substr(0, argument.find('='));
  throw std::invalid_argument(flag == "--token"
                                  ? "anyone on a host can read a command line, so a token comes "
                                    "from --token-file or TENSORCALL_TOKEN"
                                  : "unknown flag " + flag + "; see --help");
}

inline int run(const char* name, int (*command)(int, char**), int argc, char** argv) {
  try {
    return command(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << name << ": " << tensorcall::printable(error.what()) << '\n';
    return kErrorExitCode;
  }
}

}  // namespace tools
