#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/rpc/rpc.h>

#include "support/support.h"

namespace tensorcall::test {
namespace {

constexpr size_t kSmallLimit = 400'000;

size_t count_all(const std::string& text, const std::vector<RRef<int>>& references) {
  return text.size() + references.size();
}

void complain_at_length() {
  throw std::runtime_error(std::string(2 * kSmallLimit, '!'));
}

auto with_limit_from(int first_rank, Backend backend) {
  return [=](Setup& worker) {
    worker.registry.add<&count_all, &complain_at_length>();
    worker.options.backend = backend;
    if (worker.rank >= first_rank) {
      worker.options.limits.max_message_bytes = kSmallLimit;
    }
  };
}

}  // namespace

TEST_CASE("Workers with equal limits never drop each other", "[bad_messages]") {
  LocalCluster workers(2, with_limit_from(0, GENERATE(Backend::Auto, Backend::ProcessGroup)));
  const std::vector references(100, workers[0].make_rref(1));
  const std::string nearly_too_much(kSmallLimit - 200, 'x');
  CHECK(workers[0].rpc_sync<&count_all>(1, nearly_too_much, references) == kSmallLimit - 100);
  CHECK_FAILS(workers[0].rpc_sync<&complain_at_length>(1), RemoteError, "!!!");
}

TEST_CASE("A worker that refuses a message over its limit says so to the sender",
          "[bad_messages]") {
  LocalCluster workers(2, with_limit_from(1, GENERATE(Backend::Auto, Backend::ProcessGroup)));
  CHECK_FAILS(workers[0].rpc_sync<&count_all>(1, std::string(2 * kSmallLimit, 'x'),
                                              std::vector<RRef<int>>()),
              PeerLostError, "worker1");
  CHECK_FAILS(workers[1].shutdown(), PeerLostError, "worker0", "max_message_bytes");
}

}  // namespace tensorcall::test
