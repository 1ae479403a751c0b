// Runs of an example, which must end in a given way and leave no process behind.
#pragma once

#include <string>
#include <vector>

#include "catch_and_torch.h"
#include "support/program.h"

namespace examples::testing {

using Command = std::vector<std::string>;

inline tensorcall::test::Finished run_to_target(const Command& command,
                                                const Command& settings = {}) {
  auto run = tensorcall::test::Program(command, settings).finish();
  INFO(run.output);
  CHECK(run.exit_code == 0);
  CHECK_FALSE(run.left_processes);
  UNSCOPED_INFO(run.output);  // For the caller's check of a figure.
  return run;
}

/// Returns the number in the one group of `pattern`.
inline double reached_figure(const Command& command, const std::string& pattern,
                             const Command& settings = {}) {
  return run_to_target(command, settings).figure(pattern);
}

/// The output must have each of `texts`.
template <class... Texts>
void check_fails_with(const Command& command, int exit_code, const Texts&... texts) {
  const auto run = tensorcall::test::Program(command).finish();
  CHECK(run.exit_code == exit_code);
  for (const std::string& text : {std::string(texts)...}) {
    CHECK_THAT(run.output, Catch::Matchers::ContainsSubstring(text));
  }
  CHECK_FALSE(run.left_processes);
}

}  // namespace examples::testing
