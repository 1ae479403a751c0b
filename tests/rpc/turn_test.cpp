#include <tensorcall/agent/runtime/runtime.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace turns {
namespace {

std::atomic<int> destroyed_on_pool = 0;
std::atomic<int> destroyed_elsewhere = 0;

/// Knows which agent's pool must destroy it.
struct Witness {
  explicit Witness(rpc::detail::Runtime& owner) : agent(owner) {}
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness() { ++(agent.pool().owns_this_thread() ? destroyed_on_pool : destroyed_elsewhere); }

  rpc::detail::Runtime& agent;
};

TEST_CASE("A value whose last holder is a thread that receives is destroyed on the pool",
          "[turns]") {
  LocalCluster workers(1);
  rpc::detail::Runtime& agent = *workers[0].core();
  destroyed_on_pool = destroyed_elsewhere = 0;
  auto future = std::make_shared<rpc::detail::FutureState>();
  future->set_value(rpc::detail::make_value<Witness>(agent));
  {
    const rpc::detail::NoUserCode receiving(agent);
    future.reset();
  }
  CHECK(eventually([] { return destroyed_on_pool == 1; }));
  CHECK(destroyed_elsewhere == 0);
}

}  // namespace
}  // namespace turns
