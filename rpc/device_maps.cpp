#include <map>

#include <tensorcall/agent/calls/call.h>
#include <tensorcall/rpc/device_maps.h>

namespace tensorcall::detail {

/// Does nothing. Every call brings its map, and is refused if the callee cannot follow it.
void check_device_map() {}

void add_device_map_check(Registry& registry) {
  registry.add<&check_device_map>();
}

void check_device_maps(const std::shared_ptr<AgentCore>& agent, Duration timeout) {
  const Membership& members = agent->members();
  std::map<Rank, FuturePtr> answers;
  for (const auto& [peer, map] : agent->client().devices().maps()) {
    Rank rank = 0;
    try {
      rank = members.find(peer);
    } catch (const UsageError& error) {
      if (members.dynamic()) {
        continue;
      }
      throw UsageError(describe_map_for(peer) + " is wrong: " + error.what());
    }
    if (answers.contains(rank)) {
      throw UsageError(members.name(rank) + " has a device map under its name and under its rank");
    }
    answers[rank] =
        call_function<&check_device_map>(agent, {members.info(rank), timeout}, CallStyle::Async);
  }
  for (const auto& [rank, answer] : answers) {
    try {
      answer->value();
    } catch (const PeerLostError&) {  // NOLINT(bugprone-empty-catch): calls to it will say so.
    }
  }
}

}  // namespace tensorcall::detail
