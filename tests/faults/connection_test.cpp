// Connections that are reset, damaged, cut off for a while, or cannot be made for a while.
#include <linux/filter.h>
#include <sys/resource.h>

#include <tensorcall/autograd/autograd.h>

#include "faults/proxy.h"
#include "support/echo.h"
#include "support/expect.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace connections {
namespace {

std::atomic<int64_t> handled;

at::Tensor add_one(const at::Tensor& x) {
  ++handled;
  return x + 1;
}

class Sequence {
 public:
  /// Returns whether the number is the one that was due.
  bool take(int64_t number, const at::Tensor& /*load*/) {
    ++handled;
    return number == next_++;
  }

 private:
  int64_t next_ = 0;
};

int64_t value_of(const rpc::RRef<Tracked>& object) {
  ++handled;
  return object.rpc_sync<&Tracked::value>();
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&add_one, &Sequence::take, &value_of, &echo_with_note>()
      .add_constructor<Sequence>();
}

/// Makes calls of all kinds and checks their results. Returns how many handlers should have run.
int64_t work_a_round(const rpc::Agent& agent, int peer, int64_t round) {
  const std::array<int64_t, 4> sizes{1, 5'000, 40'000, 300'000};
  const auto sequence = agent.remote<Sequence>(peer);
  std::vector<rpc::Future<bool>> in_order;
  in_order.reserve(8);
  for (int64_t number = 0; number < 8; ++number) {
    in_order.push_back(
        sequence.rpc_async<&Sequence::take>(number, at::empty({sizes[(round + number) % 3]})));
  }
  const at::Tensor x = at::rand({sizes[round % 4]}).requires_grad_();
  const rpc::autograd::Context context(agent);
  const at::Tensor y = agent.rpc_sync<&add_one>(peer, x);
  expect(y.equal(x + 1), "a tensor has changed");
  context.backward({(y * x.detach()).sum()});
  expect(rpc::autograd::gradient(context.id(), x).equal(x), "a gradient has changed");
  expect(agent.rpc_sync<&value_of>(peer, agent.remote<Tracked>(1 - peer, round)) == round,
         "a reference has another value");
  for (const rpc::Future<bool>& future : in_order) {
    expect(future.get(), "a method ran out of turn");
  }
  return std::ssize(in_order) + 2;
}

void work_through(Proxy::Harm harm, int times) {
  needs_tensorpipe_backend();
  Proxy proxy(harm);
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    make_dynamic(worker);
    worker.wrap = proxy.wrapper();
  });
  handled = 0;
  std::atomic<int64_t> expected = 0;
  workers.on_each([&](const rpc::Agent& agent) {
    for (int64_t round = 0; round < 8 || proxy.harmed() < times; ++round) {
      expected += work_a_round(agent, 1 - agent.get_worker_info().rank, round);
    }
  });
  CHECK(eventually([] { return live_objects() == 0; }));
  CHECK(handled == expected);
  proxy.make_peace();
  // The proxy accepts for a worker that has gone, so the other would wait out its heartbeats.
  for (const int rank : {0, 1}) {
    workers[rank].shutdown_now();
  }
}

void needs_tcp_setup() {
  if (allows_shortcuts()) {
    SKIP("it is about what happens between hosts");
  }
}

/// While this lives, all TCP sockets of this process drop every packet, without telling the sender.
class Outage {
 public:
  Outage() {
    sock_filter drop_all{BPF_RET | BPF_K, 0, 0, 0};
    const sock_fprog program{1, &drop_all};
    for (const auto& socket : rpc::detail::tcp_sockets()) {
      if (::setsockopt(socket.fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) != 0) {
        SKIP("a TCP socket cannot be given a filter here");
      }
    }
  }
  Outage(const Outage&) = delete;
  Outage& operator=(const Outage&) = delete;
  ~Outage() {
    const int unused = 0;
    // A connection that is accepted meanwhile inherits the filter of its listener.
    for (int pass = 0; pass < 2; ++pass) {
      for (const auto& socket : rpc::detail::tcp_sockets()) {
        ::setsockopt(socket.fd, SOL_SOCKET, SO_DETACH_FILTER, &unused, sizeof unused);
      }
    }
  }
};

TEST_CASE("A thousand resets cause no error or wrong value, and each handler runs once",
          "[resets]") {
  work_through(Proxy::Harm::Reset, 1000);
}

TEST_CASE("A flipped or replayed byte is never delivered, and costs no call",
          "[resets][authentication]") {
  needs_tcp_setup();
  work_through(GENERATE(Proxy::Harm::Flip, Proxy::Harm::Replay), 30);
}

TEST_CASE("Nothing fails when the network drops all packets for 8 of the timeout's 10 seconds",
          "[resets][heartbeats]") {
  needs_tcp_setup();
  LocalCluster workers(4, serve);
  REQUIRE(serves(workers[0], 1));
  REQUIRE(serves(workers[0], 2));
  const at::Tensor x = at::rand({2'000'000});
  std::vector<rpc::Future<at::Tensor>> calls;
  {
    const Outage outage;
    // The second peer stays idle, and the third has had no connection yet.
    calls = {workers[0].rpc_async<&add_one>(1, x), workers[1].rpc_async<&add_one>(0, x),
             workers[0].rpc_async<&add_one>(3, x)};
    CHECK_FALSE(calls[0].wait_for(8s));
  }
  for (const auto& call : calls) {
    CHECK(call.get().equal(x + 1));
  }
  CHECK(serves(workers[2], 0));
}

TEST_CASE("A call waits while either side has no free descriptor", "[resets]") {
  needs_tensorpipe_backend();
  if (kSanitizerNeedsDescriptors) {
    SKIP("the sanitizer itself needs a free descriptor");
  }
  ProcessCluster cluster(2, serve);
  const pid_t starved = GENERATE(true, false) ? ::getpid() : cluster.process(1).id();
  const at::Tensor x = at::rand({100'000});
  rlimit before{};
  REQUIRE(::prlimit(starved, RLIMIT_NOFILE, nullptr, &before) == 0);
  const rlimit none{3, before.rlim_max};
  REQUIRE(::prlimit(starved, RLIMIT_NOFILE, &none, nullptr) == 0);
  const auto call = rpc::rpc_async<&add_one>(1, x);
  const bool was_done = call.wait_for(1s);
  REQUIRE(::prlimit(starved, RLIMIT_NOFILE, &before, nullptr) == 0);
  CHECK_FALSE(was_done);
  CHECK(call.get().equal(x + 1));
}

}  // namespace
}  // namespace connections
