
#include <ATen/ops/full.h>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/rendezvous.h>
#include <tensorcall/transport/rendezvous/store_location.h>

#include "startup/process_group.h"
// The rest come after it, since they bring in Catch2.
#include <catch2/generators/catch_generators.hpp>

#include "support/expect.h"
#include "support/support.h"

namespace tensorcall::test {
namespace {

int own_rank() {
  return get_worker_info().rank;
}

/// Runs `start(0)` to `start(count - 1)` side by side, and returns the text of each one's error.
std::vector<std::string> errors_of(int count, const std::function<void(int)>& start) {
  auto runs = start_threads(count, start);
  std::vector<std::string> errors(count);
  for (int index = 0; index < count; ++index) {
    try {
      runs[index].get();
    } catch (const std::exception& error) {
      errors[index] = error.what();
    }
  }
  return errors;
}

void check_collectives(c10d::Backend& group) {
  std::vector sum{at::full({3}, group.getRank() + 1.0)};
  group.allreduce(sum)->wait();
  expect(sum[0].equal(at::full({3}, 3.0)), "the all-reduce is wrong");
}

void check_calls(Agent& agent) {
  const int other = 1 - agent.get_worker_info().rank;
  expect(agent.rpc_sync<&own_rank>(other) == other, "the call is wrong");
  agent.shutdown();
}

const std::vector<std::string> kNoErrors(2);

}  // namespace

TEST_CASE("A taken port is named", "[rendezvous]") {
  const auto occupant = detail::listen_on({"127.0.0.1", 0});
  const std::string endpoint = detail::local_endpoint(occupant).to_string();
  CHECK_FAILS(Setup(0, 2, "tcp://" + endpoint).start(), UsageError, endpoint, "in use");
}

TEST_CASE("A rank that fails after the meeting is named on each, with the cause", "[rendezvous]") {
  const FreePort port;
  const auto occupant = detail::listen_on({"127.0.0.1", 0});
  const uint16_t taken = detail::local_endpoint(occupant).port;
  const int failing = GENERATE(0, 1);
  const Backend backend = GENERATE(Backend::Auto, Backend::ProcessGroup);
  const auto errors = errors_of(3, [&](int rank) {
    Setup worker(rank, 3, port.init_method());
    worker.options.backend = backend;
    if (rank == failing) {
      worker.options.port_range = PortRange{taken, taken};
    }
    static_cast<void>(worker.start());
  });
  CHECK(errors[failing].find("port") != std::string::npos);
  for (const int rank : {1 - failing, 2}) {
    CHECK(errors[rank] ==
          "worker" + std::to_string(failing) + " could not start: " + errors[failing]);
  }
}

TEST_CASE("Missing ranks are named", "[rendezvous]") {
  const FreePort port;
  const auto errors = errors_of(2, [&](int index) {
    Setup worker(2 * index, 4, port.init_method());
    worker.options.startup_timeout = index == 0 ? 3s : kPatience;
    static_cast<void>(worker.start());
  });
  for (const std::string& error : errors) {
    CAPTURE(error);
    CHECK(error.ends_with("of 4 ranks, these are missing: 1, 3"));
  }
}

TEST_CASE("Ranks that disagree on the world size are named on each", "[rendezvous]") {
  const FreePort port;
  const auto errors = errors_of(
      2, [&](int rank) { static_cast<void>(Setup(rank, 2 + rank, port.init_method()).start()); });
  CHECK(errors == std::vector<std::string>(
                      2, "cannot start the group: rank 1 has world size 3, and rank 0 has 2"));
}

TEST_CASE("A repeated rank is named on each", "[rendezvous]") {
  const FreePort port;
  const auto errors = errors_of(3, [&](int index) {
    init_process_group(Setup(std::min(index, 1), 3, port.init_method()).options);
  });
  for (const std::string& error : errors) {
    CAPTURE(error);
    CHECK(error.find("rank 1 is claimed by both") != std::string::npos);
  }
}

TEST_CASE("Calls and a process group work side by side", "[rendezvous][data_parallel]") {
  const bool group_first = GENERATE(true, false);
  const bool one_address = GENERATE(true, false);
  CAPTURE(group_first, one_address);
  const FreePort port;
  const FreePort other_port;
  const auto work = [&](int rank) {
    Setup worker(rank, 2, port.init_method());
    worker.registry.add<&own_rank>();
    const Options options = Setup(rank, 2, (one_address ? port : other_port).init_method()).options;
    auto group = group_first ? init_process_group(options) : nullptr;
    Agent agent = worker.start();
    group = group_first ? group : init_process_group(options);
    check_collectives(*group);
    check_calls(agent);
    check_collectives(*group);
  };
  CHECK(errors_of(2, work) == kNoErrors);
}

TEST_CASE("An agent runs over a group that the user made") {
  const FreePort port;
  const auto work = [&](int rank) {
    const auto group = init_process_group(Setup(rank, 2, port.init_method()).options);
    Agent agent = init_rpc(rank == 0 ? "left" : "right", Registry().add<&own_rank>(), group);
    expect(agent.get_worker_info("right").rank == 1, "the names are wrong");
    check_calls(agent);
    expect(agent.stats().traffic.process_group_messages > 0, "the group was not used");
  };
  CHECK(errors_of(2, work) == kNoErrors);
}

TEST_CASE("Members of two protocol versions make no group", "[authentication]") {
  const detail::Member newer{.name = "newer", .rank = 1, .version = 99};
  CHECK_FAILS(detail::check_no_conflict({{"older", 0}, newer}), UsageError,
              "rank 1 has protocol version 99");
}

TEST_CASE("A store's URL is read as on any system", "[addressing]") {
  using detail::StoreLocation;
  CHECK(StoreLocation::parse("file:///f:/dir/name").path == "f:/dir/name");
  CHECK(StoreLocation::parse("file:///dir/f:/name").path == "/dir/f:/name");
  CHECK(StoreLocation::parse("tcp://[2001:db8::1]:80").host == "2001:db8::1");
  CHECK_FAILS(StoreLocation::parse("tcp://[::1]"), UsageError, "a port");
  CHECK_FAILS(StoreLocation::parse("tcp://host:65536"), UsageError, "a port");
}

}  // namespace tensorcall::test
