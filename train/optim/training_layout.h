#pragma once

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <vector>

#include <tensorcall/train/checkpoint/checkpoint_error.h>
#include <tensorcall/train/optim/worker_state.h>

namespace tensorcall::detail {

/// Where the state of one DistributedOptimizer lives, as its driver knows it.
struct TrainingLayout {
  struct Worker {
    WorkerInfo info;
    WorkerShare share = {};
    /// The places of its parameters and its modules in the outline's lists.
    std::vector<size_t> parameters = {};
    std::vector<int64_t> modules = {};
  };

  /// A reference of the driver's own, through which its agent is reached.
  RefHandlePtr driver;
  /// The optimizer's name, the modules, and each parameter's name, module and group.
  Checkpoint outline;
  /// The driver comes first, and the others follow in the order of their first parameters. So a
  /// worker that plays the same part in another run has the same place, whatever its name.
  std::vector<Worker> workers;
};

/// Runs `work`, and makes what the file or a worker's check throws a CheckpointError.
template <class F>
auto with_checkpoint_errors(const char* verb, const std::filesystem::path& path, F work) {
  const std::string subject = c10::str("cannot ", verb, " the checkpoint ", path, ": ");
  try {
    return work();
  } catch (const RemoteError& error) {
    throw CheckpointError(subject + "on " + error.worker() + ", " + error.message(),
                          error.worker());
  } catch (const CheckpointError& error) {
    throw CheckpointError(subject + error.what(), error.worker());
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw CheckpointError(subject + error.what());
  } catch (const c10::Error& error) {
    throw CheckpointError(subject + error.what_without_backtrace());
  }
}

}  // namespace tensorcall::detail
