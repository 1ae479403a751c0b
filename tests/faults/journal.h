#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "support/support.h"

namespace tensorcall::test {

/// What a worker's callbacks have been told: "+name" for a join, "-name" for a graceful leave and
/// "!name" for any other loss.
class Journal {
 public:
  using Entries = std::vector<std::string>;

  void attach_to(Setup& worker) const {
    worker.options.on_join = [state = state_](const WorkerInfo& member) {
      const std::scoped_lock lock(state->mutex);
      state->entries.push_back("+" + member.name);
    };
    worker.options.on_loss = [state = state_](const PeerLoss& loss) {
      const std::scoped_lock lock(state->mutex);
      state->entries.push_back((loss.graceful ? "-" : "!") + loss.worker.name);
      state->last_cause = loss.cause;
    };
  }

  Entries entries() const {
    const std::scoped_lock lock(state_->mutex);
    return state_->entries;
  }

  std::string last_cause() const {
    const std::scoped_lock lock(state_->mutex);
    return state_->last_cause;
  }

  [[nodiscard]] bool comes_to(const Entries& expected) const {
    return eventually([&] { return entries() == expected; });
  }

 private:
  struct State {
    std::mutex mutex;
    Entries entries;
    std::string last_cause;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tensorcall::test
