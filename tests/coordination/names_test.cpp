#include <future>

#include "support/probes.h"

using namespace tensorcall::test;

namespace names {
namespace {

using Number = rpc::RRef<int64_t>;

rpc::Agent join(const std::string& name, const std::string& init_method) {
  return dynamic_member(name, init_method, add_probes).start();
}

TEST_CASE("A lookup waits for its name, and checks its type") {
  end_shared_cluster();
  LocalCluster workers(3);
  auto early = std::async(std::launch::async, [&] { return workers[2].lookup<Number>("answer"); });
  CHECK_FAILS(workers[0].lookup<Number>("answer", 5ms), rpc::TimeoutError, "publish 'answer'");
  workers[1].publish("answer", workers[1].make_rref(int64_t{42}));
  CHECK(early.get().to_here() == 42);
  CHECK(workers[1].lookup<Number>("answer").is_owner());
  CHECK(workers[1].stats().names == std::vector<std::string>{"answer"});
  CHECK_FAILS(workers[0].lookup<rpc::RRef<double>>("answer"), rpc::ProtocolError, "'answer'",
              "rref<long>", "rref<double>");

  workers[1].publish("jobs\n", workers[1].make_queue<std::string>(2));
  workers[0].lookup<rpc::Queue<std::string>>("jobs\n").push("first");
  CHECK(workers[2].lookup<rpc::Queue<std::string>>("jobs\n").pop() == "first");
  CHECK(workers[1].stats().queues.at(0).name == "jobs\n");
  CHECK_FAILS(workers[0].lookup<rpc::Queue<int>>("jobs\n"), rpc::ProtocolError, "'jobs\\x0a'",
              "queue<string>", "queue<i32>");

  CHECK_FAILS(workers[0].publish("", workers[0].make_rref(1)), rpc::UsageError, "1 to 1024");
  CHECK_FAILS(workers[0].publish("none", Number()), rpc::UsageError, "empty");
  CHECK_FAILS(workers[0].publish("theirs", workers[1].make_rref(1)), rpc::UsageError, "another");
  CHECK(workers[0].wait_for_worker("worker2").rank == 2);
  CHECK_FAILS(workers[0].wait_for_worker("nobody"), rpc::UsageError, "no worker is named");
}

TEST_CASE("A name has one publisher, until that takes it back") {
  end_shared_cluster();
  LocalCluster workers(3);
  workers[1].publish("one", workers[1].make_rref(std::make_shared<Tracked>(1)));
  for (const int rank : {0, 1, 2}) {
    CHECK_FAILS(workers[rank].publish("one", workers[rank].make_rref(2)), rpc::UsageError,
                "worker1 has published 'one' already");
  }
  CHECK_FAILS(workers[0].unpublish("one"), rpc::UsageError, "worker0 has not published");
  CHECK(live_objects() == 1);
  workers[1].unpublish("one");
  CHECK(eventually([] { return live_objects() == 0; }));
  CHECK_FAILS(workers[0].lookup<Number>("one", 20ms), rpc::TimeoutError, "timed out");
  workers[2].publish("one", workers[2].make_rref(int64_t{2}));
  CHECK(workers[0].lookup<Number>("one").to_here() == 2);
}

TEST_CASE("A name goes with its publisher, and comes back with its next life") {
  needs_tensorpipe_backend();
  end_shared_cluster();
  const FreePort port;
  const rpc::Agent actor = join("actor", port.init_method());
  CHECK_FAILS(actor.wait_for_worker("learner", 5ms), rpc::TimeoutError, "learner to join");
  for (int64_t life = 0; life < 3; ++life) {
    auto joined = std::async(std::launch::async, [&] { return actor.wait_for_worker("learner"); });
    auto found = std::async(std::launch::async, [&] { return actor.lookup<Number>("life"); });
    rpc::Agent learner = join("learner", port.init_method());
    CHECK(joined.get() == learner.get_worker_info());
    learner.publish("life", learner.make_rref(life));
    CHECK(found.get().to_here() == life);
    CHECK(join("late", port.init_method()).lookup<Number>("life").to_here() == life);

    life == 1 ? learner.shutdown() : learner.shutdown_now();
    CHECK(eventually([&] { return actor.get_workers().size() == 1; }));
    CHECK_FAILS(actor.lookup<Number>("life", 5ms), rpc::TimeoutError, "publish 'life'");
  }
}

TEST_CASE("A member that leaves closes its queues, and so need not wait for their users") {
  needs_tensorpipe_backend();
  end_shared_cluster();
  const FreePort port;
  const rpc::Agent actor = join("actor", port.init_method());
  rpc::Agent learner = join("learner", port.init_method());
  learner.publish("jobs", learner.make_queue<int>(1));
  const auto job = actor.lookup<rpc::Queue<int>>("jobs").with_timeout(0s).pop_async();
  learner.shutdown();
  CHECK_FAILS(job.get(), rpc::QueueClosedError, "closed");
}

TEST_CASE("A stop ends the waits for a name and for a worker") {
  needs_tensorpipe_backend();
  end_shared_cluster();
  const FreePort port;
  rpc::Agent alone = join("alone", port.init_method());
  auto name = std::async(std::launch::async, [&] { alone.lookup<Number>("never", 0s); });
  auto worker = std::async(std::launch::async, [&] { alone.wait_for_worker("never", 0s); });
  alone.shutdown();
  CHECK_FAILS(name.get(), rpc::Error, "alone");
  CHECK_FAILS(worker.get(), rpc::Error, "alone");
}

}  // namespace
}  // namespace names
