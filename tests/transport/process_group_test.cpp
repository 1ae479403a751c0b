#include <array>
#include <atomic>
#include <future>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

#include "support/files.h"
#include "support/patience.h"
#include "transport/messages.h"

namespace tensorcall::detail {
namespace {

/// The test may read the first two fields once `is_lost` is set.
struct Recorder final : Transport::Receiver {
  void on_message(Rank /*from*/, Message message) override {
    received.push_back(std::move(message));
  }
  void on_peer_lost(Rank /*peer*/, const std::string& why) override {
    cause = why;
    is_lost = true;
  }

  std::vector<Message> received;
  std::string cause;
  std::atomic<bool> is_lost = false;
};

/// Two ProcessGroup transports in this process, over Gloo on loopback. Neither is started.
struct GlooPair {
  explicit GlooPair(const TransportConfig& config) {
    const test::ScratchFile store;
    const auto join = [&](Rank rank) {
      Rendezvous rendezvous({name_of_rank(rank), rank, 2, {store.path()}, test::kPatience});
      return make_gloo_transport(rendezvous, config);
    };
    auto second = std::async(std::launch::async, join, 1);
    transports = {join(0), second.get()};
  }

  std::array<Recorder, 2> recorders;
  std::array<std::unique_ptr<Transport>, 2> transports;
};

}  // namespace

TEST_CASE("a process group delivers messages of all sizes in order, and then their sender's stop",
          "[process_group]") {
  const auto buffers = std::make_shared<BufferPool>(0);
  GlooPair pair({.same_host_shortcuts = GENERATE(true, false), .buffers = buffers});
  // The many small ones need several batches, and a body over 64 KiB travels apart from its batch.
  std::vector<Message> sent;
  for (uint64_t id = 0; id < 300; ++id) {
    Message& message = sent.emplace_back(test::numbered_message(id, id % 50 == 7 ? 300'000 : 3000));
    if (id % 100 == 7 || id % 100 == 99) {
      const Bytes bytes = test::numbered_message(id + 1, 100'000).body;
      bytes.copy(message.blobs.emplace_back(buffers->allocate(bytes.size())).data(), bytes.size());
    }
  }
  pair.transports[0]->start(pair.recorders[0]);
  for (const Message& message : sent) {
    pair.transports[0]->send(1, message);
  }
  pair.transports[1]->start(pair.recorders[1]);
  // A stop waits only so long for its queue, so the last message must have left before it.
  const c10::Storage& last_blob = sent.back().blobs[0].storage;
  REQUIRE(test::eventually([&] { return last_blob.use_count() == 1; }));
  pair.transports[0]->close();

  REQUIRE(test::eventually([&] { return pair.recorders[1].is_lost.load(); }));
  CHECK(test::are_equal(pair.recorders[1].received, sent));
  CHECK(pair.recorders[1].cause == "it has stopped");
  CHECK_FALSE(pair.recorders[0].is_lost);
}

TEST_CASE("a process group gives up a peer that never receives, and frees what waited for it",
          "[process_group][heartbeats]") {
  const auto buffers = std::make_shared<BufferPool>(0);
  GlooPair pair({.buffers = buffers, .heartbeat_timeout = std::chrono::milliseconds(50)});
  const Blob blob = buffers->allocate(2 * kMaxInlineTensorBytes);
  pair.transports[0]->start(pair.recorders[0]);
  pair.transports[0]->send(1, {.header = {.service = ServiceId::Server}, .blobs = {blob}});

  REQUIRE(test::eventually([&] { return pair.recorders[0].is_lost.load(); }));
  CHECK(pair.recorders[0].cause == "it answered no heartbeat for 50 ms");
  CHECK(test::eventually([&] { return blob.storage.use_count() == 1; }));
}

}  // namespace tensorcall::detail
