#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <tensorcall/rref/deadlock.h>
#include <tensorcall/rref/ledger.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// With these, a probe fits the smallest `limits.max_message_bytes`.
constexpr size_t kMostTurnsInCycle = 16;
constexpr size_t kLongestNameInProbe = 120;
constexpr size_t kMostCallsInProbe = 200;
constexpr uint8_t kMostProbeHops = 64;

struct WaitingTurn {
  Rank worker;
  uint64_t token;
  std::string name;

  auto key() const { return std::pair(worker, token); }
};

struct Probe {
  /// The turns that it has passed, from its sender on.
  std::vector<WaitingTurn> path;
  /// The sender's `Blocker::wait`.
  uint64_t wait;
  uint8_t hops_left;
  /// The calls to the receiver that the last turn waits for.
  std::vector<uint64_t> calls = {};
};

}  // namespace

/// Takes a probe as far as it gets on one worker.
class DeadlockDetector::Search {
 public:
  explicit Search(const DeadlockDetector& detector) : detector_(detector) {}

  void follow(Probe probe, WaitNode::Nodes nodes) {
    std::map<Rank, std::vector<uint64_t>> calls;
    std::vector<WaitNode::Turn> turns;
    WaitNode::for_each_awaited(
        std::move(nodes), [&](const auto&, const WaitNode::Awaited& awaited) {
          if (const auto* turn = std::get_if<WaitNode::Turn>(&awaited)) {
            turns.push_back(*turn);
          } else if (const auto* reply = std::get_if<WaitNode::Reply>(&awaited);
                     reply != nullptr && reply->agent == &detector_.runtime_) {
            if (const auto callee = detector_.client_.callee_of(reply->call)) {
              calls[*callee].push_back(reply->call);
            }
          }
        });
    for (const WaitNode::Turn& turn : turns) {
      pass(probe, turn);
    }
    if (probe.hops_left-- > 0) {
      for (const auto& [callee, ids] : calls) {
        send(probe, callee, ids);
      }
    }
  }

  WaitingTurn describe(const TurnScheduler::Blocker& blocker) const {
    return {detector_.members_.own_rank(), blocker.token,
            blocker.name->substr(0, kLongestNameInProbe)};
  }

 private:
  void pass(const Probe& probe, const WaitNode::Turn& turn) {
    const auto scheduler = std::static_pointer_cast<TurnScheduler>(turn.object.lock());
    const auto blocker = scheduler ? scheduler->blocker_of(turn.place) : std::nullopt;
    if (!blocker) {
      return;
    }
    Probe further = probe;
    if (blocker->name != nullptr) {
      const WaitingTurn next = describe(*blocker);
      if (next.key() == probe.path.front().key()) {
        scheduler->break_deadlock(turn.place, probe.wait, explain(probe.path));
        return;
      }
      if (next.key() > probe.path.front().key() || probe.path.size() == kMostTurnsInCycle ||
          std::ranges::count(probe.path, next.key(), &WaitingTurn::key) != 0) {
        return;
      }
      further.path.push_back(next);
    }
    if (passed_.insert(blocker->token).second) {
      follow(std::move(further), {blocker->awaited});
    }
  }

  void send(Probe probe, Rank callee, const std::vector<uint64_t>& calls) {
    for (auto next = calls.begin(); next != calls.end();) {
      const auto end = next + std::min<ptrdiff_t>(calls.end() - next, kMostCallsInProbe);
      probe.calls.assign(std::exchange(next, end), end);
      detector_.messenger_.send(
          callee, {make_header(ServiceId::RRef, RefRequest::DeadlockProbe), pack(probe)});
    }
  }

  std::string explain(const std::vector<WaitingTurn>& cycle) const {
    const auto text_of = [&](const WaitingTurn& turn) {
      return printable(turn.name) + " on " + detector_.members_.name(turn.worker);
    };
    std::string text =
        "it would deadlock: " + text_of(cycle.front()) + " holds its object and waits";
    for (size_t i = 1; i < cycle.size(); ++i) {
      text += " for the object of " + text_of(cycle[i]) + ", which waits";
    }
    return text + " for this call";
  }

  const DeadlockDetector& detector_;
  std::set<uint64_t> passed_;
};

void DeadlockDetector::search_from(const TurnScheduler::Blocker& origin) const {
  Search search(*this);
  search.follow({{search.describe(origin)}, origin.wait, kMostProbeHops}, {origin.awaited});
}

void DeadlockDetector::on_probe(Inbound message) const {
  auto probe = unpack<Probe>(message.in);
  if (probe.path.empty() || probe.path.size() > kMostTurnsInCycle) {
    Reader::fail("a probe has no sender, or too long a path");
  }
  WaitNode::Nodes requests;
  for (const uint64_t call : std::exchange(probe.calls, {})) {
    requests.push_back(server_.cancellation_of(message.from, call));
  }
  Search(*this).follow(std::move(probe), std::move(requests));
}

}  // namespace tensorcall::detail
