#include <future>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/process_group/signed_store.h>
#include <tensorcall/transport/rendezvous/store.h>
#include <tensorcall/transport/rendezvous/store_server.h>

#include "support/checks.h"
#include "support/files.h"

namespace tensorcall::detail {

TEST_CASE("a served store does what libtorch's do, for those who have its token", "[rendezvous]") {
  using namespace std::chrono_literals;
  Descriptor listener = listen_on({"127.0.0.1", 0});
  const Endpoint endpoint = local_endpoint(listener);
  std::optional<StoreServer> server(std::in_place, std::move(listener), Signer("right"), 8);
  const auto reach = [&](const char* token) {
    return reach_own_store(endpoint, Signer(token), kNoDeadline);
  };
  CHECK_THROWS_AS(reach("wrong"), WrongToken);

  const StorePtr store = reach("right");
  CHECK_THROWS_AS(store->wait({"large"}, 1ms), c10::DistError);
  auto awaited =
      std::async(std::launch::async, [&] { return reach("right")->get_to_str("large"); });
  const std::string large(20'000'000, 'x');
  store->set("large", large);
  CHECK((awaited.get() == large));

  CHECK(store->add("count", 2) == 2);
  CHECK(store->add("count", 3) == 5);
  CHECK(store->compareSet("key", "", "first") == "first");
  CHECK(store->compareSet("key", "other", "second") == "first");
  store->append("key", {'!'});
  CHECK(store->get_to_str("key") == "first!");
  CHECK(store->getNumKeys() == 3);
  CHECK(store->deleteKey("key"));
  CHECK_FALSE(store->check({"count", "key"}));

  server.reset();
  CHECK_THROWS_AS(store->check({"count"}), c10::DistError);
}

TEST_CASE("a record of Gloo's is believed only under its key and with its token",
          "[authentication]") {
  const test::ScratchFile file;
  const StorePtr plain = open_file_store(file.path());
  const auto with_token = [&](const char* token) -> StorePtr {
    return c10::make_intrusive<SignedStore>("p", plain, Signer(token));
  };
  with_token("right")->set("0", "an address");
  CHECK(with_token("right")->clone()->get_to_str("0") == "an address");
  with_token("wrong")->set("1", "an address");
  plain->set("p/2", plain->get("p/0"));
  plain->set("p/3", "short");
  for (const char* key : {"1", "2", "3"}) {
    CHECK_FAILS(with_token("right")->get(key), ProtocolError, "not signed");
  }
}

}  // namespace tensorcall::detail
