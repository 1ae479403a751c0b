#include "api/user.h"

namespace user {
namespace {

struct Tally {
  explicit Tally(int64_t start) : total(start) {}
  int64_t add(int64_t amount) { return total += amount; }
  int64_t read() const { return total; }
  int64_t total;
};

struct LongTally : Tally {
  using Tally::Tally;
};

TEST_CASE("API: references to values", "[api]") {
  const Solo solo(rpc::Registry().add<&scale>());
  STATIC_REQUIRE(std::is_same_v<rpc::RRef<int>::value_type, int>);
  REQUIRE_FALSE(rpc::RRef<int>().valid());

  const rpc::RRef<at::Tensor> two = rpc::remote<&scale>(0, at::ones({}), 2);
  REQUIRE(two.to_here().item<int>() == 2);
  REQUIRE(two.to_here(1min).is_same(two.to_here_async().get()));
  REQUIRE((two.is_owner() && two.confirmed_by_owner() && two.owner().name == "solo"));
  REQUIRE(two == two.with_timeout(1min));
  REQUIRE(two != solo.agent.remote<&scale>(0, at::ones({}), 2));

  REQUIRE(rpc::make_rref(3).local_value() == solo.agent.make_rref(3).to_here());
  const auto shared = std::make_shared<Tally>(4);
  REQUIRE(&solo.agent.make_rref(shared).local_value() == shared.get());
}

TEST_CASE("API: references to objects", "[api]") {
  const Solo solo(rpc::Registry()
                      .add_constructor<Tally, int64_t>()
                      .add<&Tally::add>()
                      .add_concurrent_methods<Tally, &Tally::read>()
                      .add_constructor<LongTally, int64_t>()
                      .add_methods<LongTally, &LongTally::add>());
  const rpc::RRef<Tally> tally = rpc::remote<Tally>(0, 1);
  REQUIRE(tally.rpc_async<&Tally::add>(1).get() == 2);
  REQUIRE(tally.remote<&Tally::add>(1).to_here() == 3);
  REQUIRE(tally.with_local([](Tally& inside) { return inside.add(1); }) == 4);
  REQUIRE(tally.rpc_sync<&Tally::read>() == 4);
  REQUIRE(solo.agent.remote<LongTally>(0, 5).rpc_sync<&LongTally::add>(1) == 6);
}

}  // namespace
}  // namespace user
