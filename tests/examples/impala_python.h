// Runs the Python files of the example impala, in a build that has the package.
#pragma once

#include <string>

#include "examples/runs.h"

#ifdef PYTHON_PROGRAM
namespace examples::testing {

/// `script` is a path from the top of the source tree.
inline Command python_command(const std::string& script, Command arguments) {
  arguments.insert(
      arguments.begin(),
      {"/usr/bin/env", "PYTHONPATH=" PACKAGE_FOLDER ":" SOURCE_FOLDER "/examples/impala",
       PYTHON_PROGRAM, SOURCE_FOLDER "/" + script});
  return arguments;
}

}  // namespace examples::testing
#endif
