// What a test of several workers needs. It supplies main(), so declare the program with
//
//     tensorcall_add_test(my_tests SOURCES my_test.cpp LIBRARIES tensorcall_test_support OWN_MAIN)
//
// and add EVERY_SETUP to run it under each way of moving messages.
//
//     #include "support/support.h"
//     using namespace tensorcall::test;  // Brings in `rpc::` and the chrono literals.
//
//     void serve(Setup& worker) {        // Runs for each rank, in its own process.
//       worker.registry.add<&twice>();
//       worker.options.num_worker_threads = worker.rank == 1 ? 1 : 4;
//     }
//
//     TEST_CASE("A call to a dead worker fails") {
//       ProcessCluster cluster(3, serve);  // This process is worker0.
//       CHECK(rpc::rpc_sync<&twice>("worker1", 2) == 4);
//       cluster.kill(1);
//       CHECK_FAILS(rpc::rpc_sync<&twice>("worker1", 2), rpc::PeerLostError, "worker1");
//       CHECK(eventually([&] { return cluster.agent().stats().pending_calls == 0; }));
//     }                                    // Stops the group, and checks how the others exited.
//
//     TEST_CASE("A slow network is harmless") {
//       LocalCluster workers(2, [](Setup& worker) {  // Both in this process, over real sockets.
//         serve(worker);
//         worker.wrap = tamper([](int /*to*/, const Message&) { return Fate{.delay = 5ms}; });
//       });
//       CHECK(workers[1].rpc_sync<&twice>(0, 2) == 4);
//     }
//
// A process takes most of a second to start. Tests that leave their group in order can save that
// with `shared_cluster(3, serve)`.
#pragma once

#include "support/checks.h"
#include "support/cluster.h"
#include "support/forms.h"
#include "support/process.h"
#include "support/routes.h"
#include "support/tampering.h"
#include "support/threads.h"
