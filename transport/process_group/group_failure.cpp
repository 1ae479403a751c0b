#include <climits>
#include <thread>

#include <tensorcall/transport/process_group/group_failure.h>

namespace tensorcall::detail {
namespace {

/// No one sends with this tag.
constexpr int kProbeTag = INT_MAX;
/// A dying process closes its connections one by one. So a rank waits this long before it looks at
/// them, and again before it closes its own, which others would take for a further death.
constexpr auto kSettlingTime = std::chrono::milliseconds(200);

/// Returns the ranks whose connections have closed, and closes the rest. Gloo has no call for that,
/// but it refuses a receive on a closed connection, and a wait that times out closes all others.
std::vector<int> close_gloo(c10d::Backend& group) {
  std::this_thread::sleep_for(kSettlingTime);
  std::vector<int> closed;
  std::vector<c10::intrusive_ptr<c10d::Work>> probes;
  for (int peer = 0; peer < group.getSize(); ++peer) {
    try {
      if (std::vector room{at::empty({1})}; peer != group.getRank()) {
        probes.push_back(group.recv(room, peer, kProbeTag));
      }
    } catch (const std::exception&) {
      closed.push_back(peer);
    }
  }
  for (const auto& probe : probes) {
    try {
      probe->wait(kSettlingTime);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the aim.
    }
  }
  return closed;
}

}  // namespace

GroupFailure abandon_group(c10d::Backend& group, const std::string& cause) {
  // The second wording is NCCL's.
  GroupFailure failure{.timed_out = cause.find("imed out") != std::string::npos ||
                                    cause.find("before timing out") != std::string::npos};
  if (group.getBackendName() == "gloo") {
    failure.lost = close_gloo(group);
  } else {
    group.abort();
  }
  return failure;
}

}  // namespace tensorcall::detail
