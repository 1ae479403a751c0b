#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <tensorcall/agent/runtime/task.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

class Cancellation;
class Runtime;
class Turns;

/// Tokens of the method calls that caused this work, oldest first.
using CallChain = std::vector<uint64_t>;
inline constexpr size_t kMaxCallChain = 256;

/// What follows a piece of work into handlers, through continuations and across `co_await`.
struct CallScope {
  std::shared_ptr<Runtime> agent;
  /// The autograd context, or 0. The agent only carries it.
  uint64_t context = 0;
  Deadline deadline = kNoDeadline;
  /// This is null outside the work for a request.
  std::shared_ptr<Cancellation> cancellation;
  /// This is the rank that made the request, or -1.
  int32_t caller = -1;
  CallChain chain;

  /// A method's continuations take turns at its object too. This pointer does not keep the
  /// object alive, which may hold the promise that such a continuation waits for.
  std::shared_ptr<Turns> object;
  /// The token of the turn under way, and of the method's first, or 0.
  uint64_t turn = 0;
  uint64_t first_turn = 0;
};

/// This thread's scope. In a forked child, one that came from the parent is empty.
CallScope& current_scope();

/// Makes `scope` this thread's, and returns the one that it had.
CallScope exchange_scope(CallScope scope);

class ScopeGuard {
 public:
  explicit ScopeGuard(CallScope scope) : previous_(exchange_scope(std::move(scope))) {}
  ScopeGuard(const ScopeGuard&) = delete;
  ScopeGuard& operator=(const ScopeGuard&) = delete;
  ~ScopeGuard() { exchange_scope(std::move(previous_)); }

 private:
  CallScope previous_;
};

/// This thread's scope, as it applies to work on `agent`. Contexts and chains belong to one agent.
CallScope scope_for(std::shared_ptr<Runtime> agent);

/// The scope's agent, or else the oldest live one. Throws a UsageError if there is neither.
std::shared_ptr<Runtime> scope_agent();

/// Runs a task on the agent's pool, where it may block and make calls. So may the destructors of
/// what it holds.
void run_on_pool(Runtime& agent, Task task);

}  // namespace tensorcall::detail
