#include <ranges>

#include <ATen/Context.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/rpc/seed.h>

namespace tensorcall {
namespace {

constexpr Function<"tensorcall.manual_seed", void(uint64_t)> kSeedWorker;

/// The CPU's generator uses only a seed's low 32 bits. Multiples of an odd number differ in those
/// for all ranks, and this one's lie far from the small seeds that people choose.
constexpr uint64_t kSeedStride = 0x9e3779b97f4a7c15;

}  // namespace

void manual_seed(uint64_t seed) {
  const AgentView agent = current_agent();
  const std::vector<WorkerInfo> workers = agent.get_workers();
  // Workers in one process share its generators, so the order of the calls must be fixed.
  for (const WorkerInfo& worker : workers | std::views::reverse) {
    agent.rpc_sync<kSeedWorker>(worker, seed + kSeedStride * static_cast<uint64_t>(worker.rank));
  }
}

void detail::add_seeding(Registry& registry) {
  registry.add<kSeedWorker>([](uint64_t seed) { at::manual_seed(seed); });
}

}  // namespace tensorcall
