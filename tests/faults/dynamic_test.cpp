#include <future>

#include <tensorcall/autograd/autograd.h>

#include "faults/journal.h"
#include "support/files.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace dynamics {
namespace {

at::Tensor cube_via(const at::Tensor& x, const std::string& next) {
  return next.empty() ? x * x : x * rpc::rpc_sync<&cube_via>(next, x, "");
}

int64_t read(const rpc::RRef<Tracked>& object) {
  return object.rpc_sync<&Tracked::value>();
}

Setup member(const std::string& name, const std::string& init_method) {
  return dynamic_member(name, init_method, [](Setup& worker) {
    add_probes(worker);
    worker.registry.add<&cube_via, &read>();
  });
}

rpc::Agent join(const std::string& name, const std::string& init_method,
                const Journal& journal = {}) {
  Setup setup = member(name, init_method);
  journal.attach_to(setup);
  return setup.start();
}

int serve_until_killed(const Process::Arguments& arguments) {
  const rpc::Agent agent = join(arguments[0], arguments[1]);
  wait_at(Gate::make());
  return 1;
}

std::vector<std::string> names_on(const rpc::Agent& agent) {
  std::vector<std::string> names;
  for (const rpc::WorkerInfo& worker : agent.get_workers()) {
    names.push_back(worker.name);
  }
  return names;
}

/// Where a group meets.
class Place {
 public:
  explicit Place(bool is_file = false)
      : address(is_file ? file_.init_method() : port_.init_method()) {
    needs_tensorpipe_backend();
    end_shared_cluster();
  }

 private:
  FreePort port_;
  ScratchFile file_;

 public:
  const std::string address;
};

using Names = std::vector<std::string>;

TEST_CASE("A dynamic group starts with one member, and each that joins can use all the others",
          "[dynamic_groups]") {
  const Place place(GENERATE(false, true));
  const Journal first_sees;
  const Journal last_sees;
  const rpc::Agent first = join("first", place.address, first_sees);
  CHECK(names_on(first) == Names{"first"});
  CHECK_FAILS(first.rpc_sync<&own_name>("second"), rpc::UsageError, "no worker is named");
  const auto early = first.remote<Tracked>("first", 5);

  const rpc::Agent second = join("second", place.address);
  CHECK(first.rpc_sync<&own_name>("second") == "second");
  CHECK(second.rpc_sync<&own_name>(0) == "first");
  CHECK(first_sees.comes_to({"+second"}));

  Setup setup = member("last", place.address);
  setup.options.rank = 7;
  last_sees.attach_to(setup);
  const rpc::Agent last = setup.start();
  CHECK(second.get_worker_info("last").rank == 7);
  CHECK(second.rpc_sync<&own_name>(7) == "last");
  CHECK(first.rpc_sync<&read>("last", early) == 5);
  CHECK(last.rpc_sync<&read>("first", last.remote<Tracked>("second", 6)) == 6);
  CHECK(eventually([&] { return last_sees.entries().size() == 2; }));

  const at::Tensor x = torch::full({100'000}, 2.0, torch::requires_grad());
  const rpc::autograd::Context context(last);
  context.backward({last.rpc_sync<&cube_via>("first", x, "second").sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).eq(12).all().item<bool>());
}

TEST_CASE("Workers that join at the same moment all meet", "[dynamic_groups][barriers]") {
  constexpr int kCount = 6;
  const Place place(GENERATE(false, true));
  std::vector<std::future<rpc::Agent>> joins;
  joins.reserve(kCount);
  for (int i = 0; i < kCount; ++i) {
    joins.push_back(std::async(std::launch::async,
                               [&, i] { return join("m" + std::to_string(i), place.address); }));
  }
  std::vector<rpc::Agent> agents;
  agents.reserve(kCount);
  for (auto& one : joins) {
    agents.push_back(one.get());
  }
  std::vector<std::future<Names>> rounds;
  for (rpc::Agent& agent : agents) {
    REQUIRE(agent.get_workers().size() == kCount);
    CHECK(names_on(agent) == names_on(agents[0]));
  }
  const Names expected = names_on(agents[0]);
  std::atomic<int> gathered = 0;
  rounds.reserve(kCount);
  for (rpc::Agent& agent : agents) {
    rounds.push_back(std::async(std::launch::async, [&] {
      Names names = agent.all_gather(agent.get_worker_info().name);
      ++gathered;
      if (eventually([&] { return gathered == kCount; })) {
        agent.shutdown(kPatience);  // They all leave at the same moment, too.
      }
      return names;
    }));
  }
  for (auto& round : rounds) {
    CHECK(round.get() == expected);
  }
}

TEST_CASE("A member that stops finishes its calls, waits for nobody to stop, and is dropped",
          "[dynamic_groups]") {
  const Place place;
  const Journal events;
  rpc::Agent leaver = join("leaver", place.address);
  const rpc::Agent stayer = join("stayer", place.address, events);
  const rpc::Agent third = join("third", place.address);
  const auto on_leaver = stayer.remote<Tracked>("leaver", 1);
  const auto held_by_leaver = leaver.remote<Tracked>("stayer", 2);
  const Gate gate = Gate::make();
  const auto under_way = stayer.rpc_async<&value_after>("leaver", gate, 3);
  REQUIRE(reached_here(gate));

  auto leaving = std::async(std::launch::async, [&] { leaver.shutdown(kPatience); });
  CHECK(events.comes_to({"+leaver", "+third", "-leaver"}));
  CHECK(names_on(stayer) == Names{"stayer", "third"});
  CHECK_FAILS(stayer.rpc_sync<&own_name>("leaver"), rpc::PeerLostError, "leaver has left");
  // The leaver served the store, which another has taken over.
  Setup visitor = member("visitor", place.address);
  visitor.options.rank = 9;
  CHECK(names_on(visitor.start()) == Names{"stayer", "third", "visitor"});
  CHECK(leaving.wait_for(20ms) == std::future_status::timeout);
  open_gate(gate);
  CHECK(under_way.get() == 3);
  leaving.get();

  CHECK_FAILS(read(on_leaver), rpc::PeerLostError, "leaver has left");
  CHECK(eventually([] { return live_objects() == 0; }));
  CHECK(third.rpc_sync<&own_name>("stayer") == "stayer");
  const rpc::Agent again = join("leaver", place.address);
  CHECK(names_on(again) == Names{"leaver", "stayer", "third"});
  CHECK(events.comes_to({"+leaver", "+third", "-leaver", "+visitor", "-visitor", "+leaver"}));
}

TEST_CASE("Calls to a member that is leaving are refused at once, and leave nothing to wait for",
          "[dynamic_groups][flow_control]") {
  const Place place;
  const Journal events;
  rpc::Agent leaver = join("leaver", place.address);
  Setup setup = member("stayer", place.address);
  setup.options.limits.max_queued_bytes = 64 << 10;
  events.attach_to(setup);
  rpc::Agent stayer = setup.start();
  const auto on_leaver = stayer.remote<Tracked>("leaver", 1);
  const Gate gate = Gate::make();
  const auto keeps_it_busy = stayer.remote<&value_after>("leaver", gate, 3);
  REQUIRE(reached_here(gate));

  auto leaving = std::async(std::launch::async, [&] { leaver.shutdown(kPatience); });
  CHECK(events.comes_to({"+leaver", "-leaver"}));
  for (int call = 0; call < 40; ++call) {  // Over two windows.
    CHECK_FAILS(stayer.rpc_sync<&read>({"leaver", 100ms}, on_leaver), rpc::PeerLostError,
                "has left");
  }
  CHECK_NOTHROW(stayer.shutdown(kPatience / 2));
  CHECK(leaving.wait_for(0s) == std::future_status::timeout);
  open_gate(gate);
  leaving.get();
}

TEST_CASE("A member that is killed rejoins under its name, as a new worker", "[dynamic_groups]") {
  const bool is_file = GENERATE(false, true);
  const Place place(is_file);
  const Journal events;
  // Over TCP it is the one that serves the store.
  Process first_life(serve_until_killed, {"actor", place.address});
  Setup setup = member("learner", place.address);
  setup.options.rank = 5;
  events.attach_to(setup);
  const rpc::Agent learner = setup.start();
  REQUIRE(events.comes_to({"+actor"}));
  const rpc::WorkerInfo actor = learner.get_worker_info("actor");
  const auto old_object = learner.remote<Tracked>("actor", 1);
  CHECK(read(old_object) == 1);

  first_life.kill();
  CHECK_FAILS(learner.rpc_sync<&own_name>("actor"), rpc::PeerLostError, "actor was lost");
  const Process second_life(serve_until_killed, {"actor", place.address});
  REQUIRE(events.comes_to({"+actor", "!actor", "+actor"}));

  CHECK(learner.get_worker_info("actor") == actor);
  CHECK(read(learner.remote<Tracked>(actor, 2)) == 2);
  CHECK_FAILS(read(old_object), rpc::PeerLostError, "actor was lost");
  CHECK_FAILS(learner.rpc_sync<&read>("actor", old_object), rpc::RemoteError, "PeerLostError");
}

TEST_CASE("A name or rank that a live member has is refused, and that member is unharmed",
          "[groups][dynamic_groups]") {
  const Place place;
  const Journal events;
  const rpc::Agent first = join("first", place.address, events);
  CHECK_FAILS(join("first", place.address), rpc::UsageError, "named 'first'");
  Setup setup = member("second", place.address);
  setup.options.rank = 0;
  CHECK_FAILS(setup.start(), rpc::UsageError, "rank 0 is taken");
  setup.options.rank.reset();
  setup.options.token = "another";
  CHECK_FAILS(setup.start(), rpc::UsageError, "another token");

  CHECK(join("second", place.address).rpc_sync<&own_name>("first") == "first");
  CHECK(events.comes_to({"+second", "-second"}));
}

TEST_CASE("The members of an earlier run in a store file do not hold up the next", "[rendezvous]") {
  const Place place(true);
  join("first", place.address).shutdown_now();
  join("second", place.address).shutdown_now();
  CHECK(names_on(join("first", place.address)) == Names{"first"});
}

TEST_CASE("A store file grows by as much for a late member as for an early one",
          "[dynamic_groups]") {
  const Place place(true);
  const rpc::Agent host = join("host", place.address);
  int next = 0;
  const auto growth_over = [&](int lives) {
    const std::string path = place.address.substr(std::string("file://").size());
    const auto before = std::filesystem::file_size(path);
    for (int life = 0; life < lives; ++life) {
      join("guest" + std::to_string(next++), place.address).shutdown(kPatience);
    }
    return std::filesystem::file_size(path) - before;
  };
  growth_over(64);  // The list for tensorcall-status grows until then.
  const auto early = growth_over(20);
  growth_over(40);
  CHECK(growth_over(20) < early * 11 / 10);
}

TEST_CASE("Dynamic and fixed groups do not mix", "[dynamic_groups]") {
  const bool is_file = GENERATE(false, true);
  const Place place(is_file);
  {
    const LocalCluster fixed(2, [&](Setup& worker) { worker.options.init_method = place.address; });
    CHECK_FAILS(join("newcomer", place.address), rpc::UsageError, "dynamic", "fixed size");
  }
  if (!is_file) {
    const rpc::Agent dynamic = join("newcomer", place.address);
    CHECK_FAILS(Setup(1, 2, place.address).start(), rpc::UsageError, "is dynamic");
  }
}

TEST_CASE("Options that a dynamic group cannot have are refused", "[dynamic_groups]") {
  Setup setup = member("first", FreePort().init_method());
  setup.options.world_size = 2;
  CHECK_FAILS(setup.start(), rpc::UsageError, "no world size");
  setup.options.world_size.reset();
  setup.options.backend = rpc::Backend::ProcessGroup;
  CHECK_FAILS(setup.start(), rpc::UsageError, "needs the tensorpipe backend");
}

}  // namespace
}  // namespace dynamics
