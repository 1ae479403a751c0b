#include "common/command_line.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <iostream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <type_traits>

#include <CLI/CLI.hpp>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/train/files/output_file.h>

#include "common/text.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr int kUsageExitCode = 2;

std::string with_both_spellings(const std::string& name) {
  std::string underscored = name;
  std::replace(underscored.begin() + 2, underscored.end(), '-', '_');
  return underscored == name ? name : name + "," + underscored;
}

void check_extension(const std::string& name, const fs::path& path,
                     const std::vector<std::string>& extensions) {
  std::string choices;
  for (const std::string& extension : extensions) {
    if (path.extension() == extension) {
      return;
    }
    choices += (choices.empty() ? "" : " or ") + extension;
  }
  throw std::invalid_argument(name + " must end in " + choices + ", and \"" + path.string() +
                              "\" does not");
}

template <typename T>
bool contains(Range<T> range, T value) {
  return value >= range.min && value <= range.max;
}

template <typename T>
std::string describe(Range<T> range) {
  std::ostringstream text;
  if (range.min == range.max) {
    text << range.min;
  } else {
    text << (std::is_integral_v<T> ? "a whole number" : "a number") << " from " << range.min
         << " to " << range.max;
  }
  return text.str();
}

// CLI11's own conversion reads "010" as octal, and its range check lets "nan" through.
template <typename T>
T parse_number(const std::string& name, const std::string& text, Range<T> range) {
  T value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  if (error != std::errc() || end != last || !contains(range, value)) {
    throw std::invalid_argument(name + " must be " + describe(range) + ", not \"" + text + "\"");
  }
  return value;
}

template <typename T>
void add_bounded(CLI::App& app, const std::string& name, T& value, Range<T> range,
                 const std::string& help) {
  const auto store = [name, &value, range](const std::string& text) {
    value = parse_number(name, text, range);
  };
  std::ostringstream placeholder;
  placeholder << (std::is_integral_v<T> ? "N [" : "X [") << value << "]";
  app.add_option_function<std::string>(with_both_spellings(name), store, help)
      ->type_name("number")
      ->option_text(placeholder.str());
}

void add_file(CLI::App& app, const std::string& name, const std::string& help,
              const std::function<void(const std::string&)>& store) {
  app.add_option_function<std::string>(with_both_spellings(name), store, help)
      ->type_name("FILE")
      ->option_text("FILE");
}

}  // namespace

struct CommandLine::Parser {
  Parser(const std::string& program, const std::string& description, CommonFlags& flags,
         Range<int> sizes)
      : app(description, program), common(flags), world_sizes(sizes) {}

  void adopt_launchers_world_size() {
    const std::optional<int> size = tensorcall::world_size_from_environment();
    if (!size || !tensorcall::rank_from_environment()) {
      return;
    }
    const std::string given = "the environment gives a world size of " + std::to_string(*size);
    if (app.count("--world-size") > 0 && common.world_size != *size) {
      throw std::invalid_argument("--world-size is " + std::to_string(common.world_size) +
                                  ", but " + given);
    }
    if (!contains(world_sizes, *size)) {
      throw std::invalid_argument(given + ", but it must be " + describe(world_sizes));
    }
    common.world_size = *size;
  }

  void check_outputs() const {
    // Other ranks may be on hosts that lack rank 0's folders.
    if (tensorcall::rank_from_environment().value_or(0) != 0) {
      return;
    }
    std::set<fs::path> seen;
    for (const fs::path& path : outputs) {
      tensorcall::check_writable(path);
      if (!seen.insert(fs::weakly_canonical(fs::absolute(path))).second) {
        throw std::invalid_argument("\"" + path.string() + "\" is given for two outputs");
      }
    }
  }

  CLI::App app;
  CommonFlags& common;
  Range<int> world_sizes;
  std::vector<fs::path> outputs;
  std::vector<std::pair<std::function<bool()>, std::string>> rules;
};

CommandLine::CommandLine(const std::string& program, const std::string& description,
                         CommonFlags& common, Range<int> world_sizes)
    : parser_(std::make_unique<Parser>(program, description, common, world_sizes)) {
  add_number("--world-size", common.world_size, world_sizes, "How many processes take part");
  add_bounded(parser_->app, "--seed", common.seed, {.min = 0}, "Seeds all random numbers");
  parser_->app
      .add_option_function<std::string>(
          "--device",
          [&common](const std::string& text) { common.devices = Devices(lower_case(text)); },
          "Where the models compute: cuda shares the ranks out over the GPUs, and cuda:1 is one")
      ->type_name("DEVICE")
      ->option_text("DEVICE [cpu]");
  add_switch("--traffic", common.traffic, "Print which way each worker's messages went");
}

CommandLine::CommandLine(CommandLine&&) noexcept = default;
CommandLine& CommandLine::operator=(CommandLine&&) noexcept = default;
CommandLine::~CommandLine() = default;

void CommandLine::add_number(const std::string& name, int& value, Range<int> range,
                             const std::string& help) {
  add_bounded(parser_->app, name, value, range, help);
}

void CommandLine::add_number(const std::string& name, double& value, Range<double> range,
                             const std::string& help) {
  add_bounded(parser_->app, name, value, range, help);
}

void CommandLine::add_switch(const std::string& name, bool& value, const std::string& help) {
  parser_->app.add_flag(with_both_spellings(name), value, help);
}

void CommandLine::forbid_together(const std::string& name, const std::string& other) {
  parser_->app.get_option(name)->excludes(other);
}

void CommandLine::add_text(const std::string& name, std::string& value,
                           const std::vector<std::string>& choices, const std::string& help) {
  const std::string listed = CLI::detail::join(choices, "|");
  const auto store = [name, &value, choices, listed](const std::string& text) {
    value = choices.empty() ? text : lower_case(text);
    if (!choices.empty() && std::ranges::find(choices, value) == choices.end()) {
      throw std::invalid_argument(name + " must be one of " + listed + ", not \"" + text + "\"");
    }
  };
  parser_->app.add_option_function<std::string>(with_both_spellings(name), store, help)
      ->option_text((choices.empty() ? "TEXT" : listed) + " [" + value + "]");
}

void CommandLine::add_folder(const std::string& name, std::optional<fs::path>& path,
                             const std::string& help) {
  add_input(name, path, help);
  parser_->app.get_option(name)->type_name("DIR")->option_text("DIR");
}

void CommandLine::add_input(const std::string& name, std::optional<fs::path>& path,
                            const std::string& help) {
  add_file(parser_->app, name, help, [&path](const std::string& text) { path = text; });
}

void CommandLine::add_output(const std::string& name, std::optional<fs::path>& path,
                             const std::string& help) {
  const auto store = [&path, &outputs = parser_->outputs](const std::string& text) {
    path = outputs.emplace_back(text);
  };
  add_file(parser_->app, name, help, store);
}

void CommandLine::add_outputs(const std::string& name, std::vector<fs::path>& paths,
                              const std::vector<std::string>& extensions, const std::string& help) {
  const auto store = [name, &paths, extensions,
                      &outputs = parser_->outputs](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      check_extension(name, text, extensions);
      paths.push_back(outputs.emplace_back(text));
    }
  };
  parser_->app
      .add_option_function<std::vector<std::string>>(with_both_spellings(name), store, help)
      ->allow_extra_args(false)
      ->type_name("FILE")
      ->option_text("FILE");
}

void CommandLine::add_rule(std::function<bool()> broken, const std::string& complaint) {
  parser_->rules.emplace_back(std::move(broken), complaint);
}

std::optional<int> CommandLine::parse(int argc, char** argv) {
  std::vector<std::string> last_first;
  for (int index = argc - 1; index > 0; --index) {
    last_first.push_back(trimmed(argv[index]));
  }
  try {
    parser_->app.parse(last_first);
    parser_->adopt_launchers_world_size();
    for (const auto& [broken, complaint] : parser_->rules) {
      if (broken()) {
        throw std::invalid_argument(complaint);
      }
    }
    parser_->check_outputs();
    return std::nullopt;
  } catch (const CLI::Success& help) {
    return parser_->app.exit(help);
  } catch (const std::exception& error) {
    // CLI11 starts some of its messages with the program's name, and not others.
    const std::string prefix = program() + ": ";
    const std::string message = tensorcall::printable(error.what());
    std::cerr << (message.starts_with(prefix) ? "" : prefix) + message +
                     "\nRun with --help to see the flags.\n";
    return kUsageExitCode;
  }
}

const std::string& CommandLine::program() const {
  return parser_->app.get_name();
}

const CommonFlags& CommandLine::common() const {
  return parser_->common;
}

}  // namespace examples
