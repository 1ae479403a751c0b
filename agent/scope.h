#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <tensorcall/transport/time.h>

namespace tensorcall::detail {

class AgentCore;
class Cancellation;

/// Tokens of the method calls that caused this work, oldest first.
using CallChain = std::vector<uint64_t>;
inline constexpr size_t kMaxCallChain = 256;

/// What follows a piece of work into handlers, through continuations and across `co_await`.
struct CallScope {
  std::shared_ptr<AgentCore> agent;
  /// The autograd context, or 0. The agent only carries it.
  uint64_t context = 0;
  bool grad_enabled = true;
  Deadline deadline = kNoDeadline;
  /// Null outside the work for a request.
  std::shared_ptr<Cancellation> cancellation;
  CallChain chain;
};

/// This thread's scope. Its `grad_enabled` is brought up to date by each call.
CallScope& current_scope();

/// Makes `scope` this thread's, grad mode included, and returns the one that it had.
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
CallScope scope_for(std::shared_ptr<AgentCore> agent);

/// The scope's agent, or else the oldest live one. Throws a UsageError if there is neither.
std::shared_ptr<AgentCore> scope_agent();

}  // namespace tensorcall::detail
