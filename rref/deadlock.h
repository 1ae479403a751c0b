#pragma once

#include <tensorcall/agent/calls/service.h>
#include <tensorcall/rref/turn_scheduler.h>

// Finds methods that wait for each other's objects, by edge chasing (Chandy, Misra and Haas, 1983).
//
// A turn that waits while others queue behind it sends a probe along what it waits for: to the
// requests of its calls, to what their handlers wait for, and at each object to the turn that is in
// the way. A probe that comes back to the wait that sent it has been round a cycle, and the entrant
// that closed the cycle is refused. Every turn of a cycle sends probes, but a probe passes only
// turns that are less than its sender, so one call fails and the others go on.

namespace tensorcall::detail {

// Neither blocks, and neither may be called under the turnstiles' lock.
void search_for_deadlock(AgentCore& agent, const Turnstile::Blocker& origin);
void on_deadlock_probe(AgentCore& agent, Inbound message);

}  // namespace tensorcall::detail
