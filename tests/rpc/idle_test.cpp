#include <ctime>

#include "support/echo.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace idling {
namespace {

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&echo_with_note, &cpu_seconds>();
}

TEST_CASE("Connected, idle workers use under 1% of a core, and stay usable", "[idle]") {
  constexpr std::chrono::duration<double> kIdle = 3s;
  ProcessCluster cluster(2, serve);
  REQUIRE(serves_megabytes(cluster.agent(), 1));
  CHECK(rpc::remote<&sum>(1, 1, 2).to_here() == 3);
  std::this_thread::sleep_for(500ms);  // libtorch's own threads spin for a while after their work.

  const double peer_before = rpc::rpc_sync<&cpu_seconds>(1);
  const double own_before = cpu_seconds();
  std::this_thread::sleep_for(kIdle);
  CHECK(cpu_seconds() - own_before < 0.01 * kIdle.count());
  CHECK(rpc::rpc_sync<&cpu_seconds>(1) - peer_before < 0.01 * kIdle.count());
  CHECK(serves_megabytes(cluster.agent(), 1));
}

}  // namespace
}  // namespace idling
