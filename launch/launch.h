// Starts a job's workers on this host, as torchrun does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tensorcall/launch/launch_options.h>

namespace tensorcall {

/// Runs `command` once for each of this host's ranks, and waits. When a worker fails, names it on
/// standard error and stops the rest. Forwards signals meanwhile, so only one call may run at a
/// time.
///
/// Returns 0, the first failed worker's exit code, or 128 plus the signal that killed that worker
/// or stopped the launcher. Throws UsageError for bad options or a program that cannot be run.
int launch(const LaunchOptions& options, const std::vector<std::string>& command);

/// Lets a program start its own workers. `argv` is main's.
///
///     if (auto code = tensorcall::spawn_workers(2, argv)) return *code;
///
/// In a process that a launcher has given a rank, returns nothing. In any other, launches this
/// program `world_size` times and returns the job's exit code.
std::optional<int> spawn_workers(int world_size, char** argv);
/// The same, with all of the launcher's options.
std::optional<int> spawn_workers(const LaunchOptions& options, char** argv);

}  // namespace tensorcall
