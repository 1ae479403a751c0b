#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/rpc/rpc.h>

#include "support/echo.h"
#include "support/support.h"

namespace tensorcall::test {
namespace {

constexpr size_t kSmallLimit = 400'000;

size_t count_all(const std::string& text, const std::vector<RRef<int>>& references) {
  return text.size() + references.size();
}

std::string make_text(size_t size) {
  return std::string(size, 'x');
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

TEST_CASE("A message over its receiver's limit fails that call alone", "[bad_messages]") {
  const auto configure = with_limit_from(1, GENERATE(Backend::Auto, Backend::ProcessGroup));
  const bool takes_shortcuts = GENERATE(true, false);
  LocalCluster workers(2, [&](Setup& worker) {
    configure(worker);
    worker.registry.add<&make_text, &echo_with_note>();
    worker.options.same_host_shortcuts = takes_shortcuts;
    // The calls below overfill this window, unless each gives all its bytes back.
    worker.options.limits.max_queued_bytes = kSmallLimit;
    if (worker.rank == 1) {
      worker.options.limits.max_message_bytes = kSmallLimit / 4;
    }
  });
  const std::string cause = "more than its receiver's limits.max_message_bytes (100000)";
  for (const size_t size : {kSmallLimit / 2, 2 * kSmallLimit, 3 * kSmallLimit}) {
    const std::vector references(3, workers[0].make_rref(1));
    CHECK_FAILS(workers[0].rpc_sync<&count_all>(1, std::string(size, 'x'), references),
                ProtocolError, "worker1", cause);
    CHECK_FAILS(serves(workers[0], 1, "", static_cast<int>(size)), ProtocolError, cause);
    CHECK_FAILS(workers[1].rpc_sync<&make_text>(0, size), ProtocolError, "worker0", cause);
  }
  CHECK(serves(workers[0], 1, "", 10'000));
  CHECK(eventually([&] { return workers[0].stats().owned_rrefs == 0; }));
}

}  // namespace tensorcall::test
