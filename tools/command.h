// What the tools' main functions have in common.
#pragma once

#include <exception>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

#include <tensorcall/wire/error.h>

namespace tools {

inline constexpr int kErrorExitCode = 2;

/// The exit code, if there is nothing more to do.
inline std::optional<int> parse(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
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
