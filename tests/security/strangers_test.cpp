// What the ports of a worker, of the store and of Gloo do with connections that are not a peer's.

#include <atomic>
#include <future>
#include <random>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/wire/frame.h>
#include <tensorcall/wire/pack.h>

#include "security/workers.h"
#include "support/listeners.h"
#include "support/stranger.h"

namespace tensorcall::test::security {
namespace {

using Catch::Matchers::ContainsSubstring;

/// An HTTP request with a terminal's escape in it, a length of 4 GiB, and random bytes.
std::vector<std::string> rubbish() {
  std::vector<std::string> texts{"GET /\x1b[2J HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
                                 std::string(64, '\xff')};
  std::mt19937 random(4);  // NOLINT(bugprone-random-generator-seed)
  for (int text = 0; text < 20; ++text) {
    std::ranges::generate(texts.emplace_back(64 + random() % 2000, '\0'),
                          [&] { return static_cast<char>(random()); });
  }
  return texts;
}

/// Sends a health check and the rubbish, and returns connections that stay and say nothing more.
std::vector<Stranger> pester(const detail::Endpoint& endpoint) {
  CHECK(detail::try_connecting(endpoint));
  for (const std::string& text : rubbish()) {
    Stranger stranger(endpoint);
    stranger.send(text);
    CHECK_NOTHROW(stranger.read_to_end());
  }
  std::vector<Stranger> silent;
  silent.emplace_back(endpoint);
  silent.emplace_back(endpoint).send(std::string(1, '\0'));
  return silent;
}

Agent start_worker(int rank, const std::string& init_method, bool dynamic,
                   Backend backend = Backend::Auto) {
  Setup worker(rank, 2, init_method);
  serve(worker);
  worker.options.token = "right";
  worker.options.backend = backend;
  if (dynamic) {
    make_dynamic(worker);
  }
  return worker.start();
}

detail::Endpoint endpoint_of(const FreePort& port) {
  return {"127.0.0.1", static_cast<uint16_t>(port.number())};
}

}  // namespace

TEST_CASE("Strangers at the store's port do not keep a fixed group from starting",
          "[stray_connections]") {
  const Backend backend = GENERATE(Backend::Auto, Backend::ProcessGroup);
  const FreePort port;
  const CapturedLog log;
  auto leader = std::async(std::launch::async, [&] {
    start_worker(0, port.init_method(), false, backend).shutdown(kPatience);
  });
  REQUIRE(eventually([&] { return static_cast<bool>(detail::try_connecting(endpoint_of(port))); }));
  const auto silent = pester(endpoint_of(port));
  CHECK(serves(start_worker(1, port.init_method(), false, backend), "worker0"));
  leader.get();
  CHECK_THAT(log.text(), !ContainsSubstring("\x1b"));
}

TEST_CASE("Gloo's ports let no stranger in once the group has connected", "[stray_connections]") {
  const auto earlier = own_listeners();
  LocalCluster workers(2, [](Setup& worker) {
    serve(worker);
    worker.options.backend = Backend::ProcessGroup;
  });
  const auto endpoints = listeners_since(earlier);
  REQUIRE(endpoints.size() == 2);
  for (const detail::Endpoint& endpoint : endpoints) {
    CHECK_FALSE(detail::try_connecting(endpoint));
  }
  CHECK(serves(workers[0], 1));
  CHECK(serves(workers[1], 0));
}

#if TENSORCALL_WITH_TENSORPIPE
namespace {

std::atomic<int> calls_run;

void count_call() {
  ++calls_run;
}

/// Returns what a worker answers to a holder of its token whose hello has this version.
std::string answer_to_version(const detail::Endpoint& endpoint, uint32_t version) {
  Stranger stranger(endpoint);
  detail::Tls tls(detail::Signer("right"), detail::Tls::Role::Client);
  for (std::string flight;; flight = stranger.read_some()) {
    std::string_view input = flight;
    std::string output;
    const bool is_done = tls.shake_hands(input, output);
    if (is_done) {
      tls.encrypt(detail::pack(std::pair(uint32_t{sizeof version}, version)), output);
    }
    stranger.send(output);
    if (is_done) {
      break;
    }
  }
  const std::string records = stranger.read_to_end();
  std::string_view input = records;
  std::string answer(records.size(), '\0');
  tls.decrypt(input, answer);
  return answer;
}

}  // namespace

TEST_CASE("A dynamic group withstands strangers at all of its ports, and still takes members",
          "[stray_connections][bad_messages]") {
  const auto earlier = own_listeners();
  const FreePort port;
  const CapturedLog log;
  const Agent first = start_worker(0, port.init_method(), true);
  const Agent second = start_worker(1, port.init_method(), true);
  const auto endpoints = listeners_since(earlier);
  REQUIRE(endpoints.size() == 3);  // The store's is one.
  std::vector<std::vector<Stranger>> silent;
  silent.reserve(endpoints.size());
  for (const detail::Endpoint& endpoint : endpoints) {
    silent.push_back(pester(endpoint));
  }
  CHECK(serves(first, "worker1"));
  const Agent third = start_worker(2, port.init_method(), true);
  CHECK(serves(third, "worker0"));
  CHECK(serves(second, "worker2"));
  CHECK_THAT(log.text(), !ContainsSubstring("\x1b"));
}

TEST_CASE("Another job or version is told why it is refused, and its call is not run",
          "[authentication]") {
  const bool dynamic = GENERATE(false, true);
  const auto earlier = own_listeners();
  const ScratchFile file;
  std::vector<Message> recorded;
  LocalCluster workers(2, [&](Setup& worker) {
    worker.registry.add<&count_call>();
    worker.options.init_method = file.init_method();
    worker.options.token = "right";
    if (dynamic) {
      make_dynamic(worker);
    } else if (worker.rank == 0) {
      worker.wrap = tamper([&](int /*to*/, const Message& message) {
        if (message.header.service == ServiceId::Server && recorded.empty()) {
          recorded.push_back(message);
        }
        return Fate{};
      });
    }
  });
  calls_run = 0;
  workers[0].rpc_sync<&count_call>("worker1");
  const Message call = dynamic ? Message{{.service = ServiceId::Server}} : recorded.at(0);

  const detail::Credentials other_job{"another job", 0, 2, detail::Signer("right")};
  const auto endpoints = listeners_since(earlier);
  REQUIRE(endpoints.size() == 2);
  for (const detail::Endpoint& endpoint : endpoints) {
    CHECK_THAT(Stranger(endpoint).try_handshake(other_job, 1), ContainsSubstring("different jobs"));
    CHECK_THAT(answer_to_version(endpoint, 99), ContainsSubstring("version 99"));
    Stranger hasty(endpoint);
    std::string frame;
    detail::append_frame(frame, call);
    hasty.send(frame);
    hasty.finish_sending();
    hasty.read_to_end();
  }
  workers[0].rpc_sync<&count_call>("worker1");
  workers.finish();
  CHECK(calls_run == 2);
}

TEST_CASE("Connections that have not said hello are capped, and a peer still gets in",
          "[stray_connections]") {
  constexpr int kCap = 8;
  constexpr int kStrangers = 100;
  const bool dynamic = GENERATE(false, true);
  const auto earlier = own_listeners();
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.options.limits.max_unauthenticated_connections = kCap;
    if (dynamic) {
      make_dynamic(worker);
    }
  });
  std::vector<std::vector<Stranger>> crowds;
  for (const detail::Endpoint& endpoint : listeners_since(earlier)) {
    std::vector<Stranger>& crowd = crowds.emplace_back();
    for (int stranger = 0; stranger < kStrangers; ++stranger) {
      crowd.emplace_back(endpoint);
    }
    // There is room for each member besides. Well within the time that a handshake may take:
    CHECK(eventually(
        [&] {
          return std::ranges::count_if(crowd, &Stranger::is_dropped) >= kStrangers - kCap - 2;
        },
        10s));
    CHECK(crowd.front().is_dropped());
    CHECK_FALSE(crowd.back().is_dropped());
  }
  CHECK(crowds.size() == (dynamic ? 3 : 2));  // A dynamic group's store is one.
  CHECK(serves(workers[0], "worker1"));
  CHECK(serves(workers[1], "worker0"));
}
#endif

}  // namespace tensorcall::test::security
