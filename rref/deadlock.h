#pragma once

#include <tensorcall/agent/calls/client.h>
#include <tensorcall/rref/turn_scheduler.h>

// Finds methods that wait for each other's objects, by edge chasing (Chandy, Misra and Haas, 1983).
//
// A turn that waits while others queue behind it sends a probe along what it waits for: to the
// requests of its calls, to what their handlers wait for, and at each object to the turn that is in
// the way. A probe that comes back to the wait that sent it has been round a cycle, and the request
// that closed the cycle is refused. Every turn of a cycle sends probes, but a probe passes only
// turns that are less than its sender, so one call fails and the others go on.

namespace tensorcall::detail {

/// Any thread may call either method, but not under `turns_mutex`. Neither blocks.
class DeadlockDetector {
 public:
  DeadlockDetector(const Runtime& runtime, const Membership& members, Messenger& messenger,
                   const Client& client, Server& server)
      : runtime_(runtime),
        members_(members),
        messenger_(messenger),
        client_(client),
        server_(server) {}

  void search_from(const TurnScheduler::Blocker& origin) const;
  void on_probe(Inbound message) const;

 private:
  class Search;

  const Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  const Client& client_;
  Server& server_;
};

}  // namespace tensorcall::detail
