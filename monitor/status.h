#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent/runtime/stats.h>

namespace tensorcall {

struct StatusOptions {
  /// Where the job met, as in `Options`. Empty stands for every job of which this user runs a
  /// worker on this host. Those workers need no token.
  std::string init_method = {};
  /// In its place: only the jobs of this worker process here, or of those that this process
  /// started.
  std::optional<int64_t> process = {};
  /// By default TENSORCALL_TOKEN, or the first line of the file that TENSORCALL_TOKEN_FILE names.
  std::optional<std::string> token = {};
  /// How long a worker has to answer. It cannot be unlimited.
  Duration timeout = std::chrono::seconds(2);
};

enum class WorkerState : uint8_t {
  Alive,
  /// It has dropped its connections, and waits for its handlers to return.
  Stopping,
  /// It did not answer in time, and no member has given it up: frozen, or out of reach.
  Silent,
  /// A member has given it up, or its process is gone.
  Lost,
  /// It left a dynamic group by `shutdown`.
  Left,
  /// It refused to answer, or cannot be asked from here.
  Unknown,
};

/// "alive", "stopping" and so on.
std::string to_string(WorkerState state);

/// Its texts are the workers' own: see `printable`.
struct WorkerStatus {
  /// Without a name, and of rank -1, if no member could tell them.
  WorkerInfo worker;
  WorkerState state = WorkerState::Unknown;
  /// It is alive in `shutdown`, where it serves until the group can do without it.
  bool in_shutdown = false;
  /// Why it is in that state. For one that answered, why another member has given it up, if any
  /// has.
  std::string note = {};
  /// Empty and 0 where they are not known.
  std::string host = {};
  int64_t process = 0;
  /// Of one that answered.
  std::optional<Stats> stats = {};
};

struct JobStatus {
  /// The files of the job's trace start with it too.
  std::string id;
  /// Empty if the job brought its own process group, or no worker answered.
  std::string init_method = {};
  bool dynamic = false;
  /// By rank. Of those that have gone from a dynamic group, only the latest.
  std::vector<WorkerStatus> workers = {};
};

/// Asks a running job's workers how they are. They do not take the asker for a member.
///
/// With an `init_method` it returns that one job. It throws a UsageError if the job refuses the
/// token, a PeerLostError if no job is there, and a TimeoutError if none of it answers. A `process`
/// that has no job is a PeerLostError too.
std::vector<JobStatus> query_status(const StatusOptions& options = {});

}  // namespace tensorcall
