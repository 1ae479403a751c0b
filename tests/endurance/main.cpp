#include <iostream>

#include <CLI/CLI.hpp>

#include "endurance/endurance.h"
#include "support/process.h"
#include "support/sanitized.h"

namespace {

using namespace tensorcall::test;

constexpr int kSkipped = 77;

int run_endurance(int argc, char** argv) {
  CLI::App app("Long runs that exit with 1 if they miss their targets.", "endurance");
  app.require_subcommand(1);
  app.option_defaults()->always_capture_default();

  ChaosPlan chaos;
  auto* chaos_command = app.add_subcommand("chaos", "Four workers under kills and freezes");
  chaos_command->add_option("--faults", chaos.faults)->check(CLI::PositiveNumber);
  chaos_command->add_option("--seed", chaos.seed);
  chaos_command->add_option("--heartbeat-timeout-ms", chaos.heartbeat_timeout_ms)
      ->check(CLI::Range(100, 10'000));
  chaos_command->add_flag("--on-hosts", chaos.on_hosts, "Adds partitions; for on_hosts.sh");

  SoakPlan soak;
  auto* soak_command = app.add_subcommand("soak", "Watches memory, threads and descriptors");
  soak_command->add_option("--calls", soak.calls)->check(CLI::Range(10'000, 2'000'000'000));
  soak_command->add_option("--references", soak.references)->check(CLI::PositiveNumber);

  FloodPlan flood;
  auto* flood_command = app.add_subcommand("flood", "Outruns a slow handler under a memory cap");
  flood_command->add_option("--mebibytes", flood.mebibytes)->check(CLI::PositiveNumber);
  flood_command->add_option("--window-mebibytes", flood.window_mebibytes)
      ->check(CLI::PositiveNumber);

  CLI11_PARSE(app, argc, argv);
  if (chaos_command->parsed()) {
    run_chaos(chaos);
  } else if (kSanitized) {
    std::cout << "skipped: a sanitizer's own memory would be measured\n";
    return kSkipped;
  } else if (soak_command->parsed()) {
    run_soak(soak);
  } else {
    run_flood(flood);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (const auto code = Process::run_if_child({argv, argv + argc})) {
    return *code;
  }
  std::cout << std::unitbuf;
  try {
    return run_endurance(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "MISSED: " << error.what() << '\n';
    return 1;
  }
}
