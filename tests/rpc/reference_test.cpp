#include "support/probes.h"

using namespace tensorcall::test;

namespace references {
namespace {

using Number = rpc::RRef<int64_t>;
using Object = rpc::RRef<Tracked>;
using Directory = std::map<std::string, std::vector<Number>>;

at::Tensor zeros(int64_t size) {
  return torch::zeros({size});
}
void add_one(rpc::RRef<at::Tensor> x) {
  x.with_local([](at::Tensor& value) { value.add_(1); });
}
int64_t fetch_number(Number number) {
  return number.to_here();
}
int64_t read_in_place(Number number) {
  return number.local_value();
}
std::pair<rpc::WorkerInfo, bool> describe(Number number) {
  return {number.owner(), number.is_owner()};
}
Number pass_back(Number number) {
  return number;
}
Number make_on(int rank, int64_t value) {
  return rpc::remote<&sum>(rank, value, 0);
}
Directory make_directory() {
  return {{"own", {rpc::make_rref(int64_t{10})}}, {"others", {make_on(0, 20), make_on(2, 30)}}};
}
int64_t value_of(Object object) {
  return object.rpc_sync<&Tracked::value>();
}

bool all_confirmed(std::vector<Number> numbers) {
  return std::ranges::all_of(numbers, &Number::confirmed_by_owner);
}

Object kept;
void keep(Object object) {
  kept = std::move(object);
}
int64_t value_of_kept() {
  return value_of(kept);
}

/// Passes the reference along the route. Nobody waits, so each drops it while it is in transit.
rpc::Future<int64_t> hand_on(Object object, std::vector<int> route) {
  if (route.empty()) {
    return object.rpc_async<&Tracked::value>();
  }
  return rpc::rpc_async<&hand_on>(route[0], object, std::vector(route.begin() + 1, route.end()));
}

class Unbuildable {
 public:
  Unbuildable() { throw std::invalid_argument("no parts"); }
  int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&zeros, &add_one, &fetch_number, &read_in_place, &describe, &pass_back, &make_on>()
      .add<&make_directory, &value_of, &all_confirmed, &keep, &value_of_kept, &hand_on,
           &Unbuildable::size>()
      .add_constructor<Unbuildable>();
}

ProcessCluster& group() {
  return shared_cluster(3, serve);
}

TEST_CASE("remote returns at once, and every use waits until the value exists",
          "[references][self_calls]") {
  group();
  REQUIRE(all_references_end());
  const int owner = SELF_OR_PEER;
  const Gate gate = Gate::make();
  const Number number = rpc::remote<&value_after>(owner, gate, 7);
  const std::vector uses{number.to_here_async(), rpc::rpc_async<&read_in_place>(owner, number),
                         rpc::rpc_async<&fetch_number>(owner, number),
                         rpc::rpc_async<&fetch_number>(2, number)};
  REQUIRE(reached(owner, gate));
  CHECK_FALSE(uses[0].wait_for(50ms));
  CHECK(std::ranges::none_of(uses, &rpc::Future<int64_t>::done));

  rpc::rpc_sync<&open_gate>(owner, gate);
  CHECK(rpc::wait_all(uses) == std::vector<int64_t>{7, 7, 7, 7});
}

TEST_CASE("The value stays on its owner until it is fetched", "[references]") {
  group();
  REQUIRE(all_references_end());
  const uint64_t before = bulk_bytes(stats_of(1));
  const auto tensor = rpc::remote<&zeros>(1, 1'000'000);
  rpc::rpc_sync<&add_one>(1, tensor);
  CHECK(bulk_bytes(stats_of(1)) - before < 1'000'000);
  CHECK(stats_of(1).owned_rrefs == 1);
  CHECK(stats_of(0).owned_rrefs == 0);
  CHECK(stats_of(0).held_rrefs == 1);
  CHECK(tensor.to_here().sum().item<float>() == 1'000'000);
}

TEST_CASE("to_here gives a fresh copy elsewhere, and the tensor itself on the owner",
          "[references]") {
  group();
  const int64_t size = GENERATE(4, 400'000);
  const auto theirs = rpc::remote<&zeros>(1, size);
  const at::Tensor first = theirs.to_here();
  theirs.to_here().add_(5);
  CHECK(theirs.to_here().equal(zeros(size)));
  rpc::rpc_sync<&add_one>(1, theirs);
  CHECK(theirs.to_here_async().get().equal(zeros(size) + 1));
  CHECK(first.equal(zeros(size)));

  const auto mine = rpc::remote<&zeros>(0, size);
  CHECK(mine.to_here().is_same(mine.local_value()));
  CHECK(mine.to_here(kPatience).is_same(mine.local_value()));
  CHECK(mine.to_here_async().get().is_same(mine.local_value()));
}

TEST_CASE("A fetch is a snapshot, which later changes on the owner do not reach",
          "[references][snapshots]") {
  group();
  const auto tensor = rpc::remote<&zeros>(1, 2'000'000);
  std::vector<rpc::Future<at::Tensor>> fetches;
  for (int step = 0; step < 8; ++step) {
    fetches.push_back(tensor.to_here_async());
    rpc::rpc_sync<&add_one>(1, tensor);
  }
  for (const at::Tensor& fetched : rpc::wait_all(fetches)) {
    CHECK(fetched.min().equal(fetched.max()));
  }
}

TEST_CASE("A local value becomes a reference that peers can use", "[references]") {
  group();
  const Number number = rpc::make_rref(int64_t{5});
  CHECK(number.is_owner());
  CHECK(number.owner() == rpc::get_worker_info());
  CHECK(rpc::rpc_sync<&fetch_number>(1, number) == 5);
  number.local_value() = 6;
  CHECK(rpc::rpc_sync<&fetch_number>(2, number) == 6);

  const auto shared = std::make_shared<Tracked>(8);
  const Object object = rpc::make_rref(shared);
  CHECK(&object.local_value() == shared.get());
  CHECK(rpc::rpc_sync<&value_of>(1, object) == 8);
  CHECK_FAILS(rpc::make_rref(std::shared_ptr<Tracked>()), rpc::UsageError, "null");
}

TEST_CASE("Every copy names the same owner, and only there can the value be used in place",
          "[references]") {
  group();
  const Number number = rpc::remote<&sum>(1, 1, 2);
  for (int rank = 0; rank < 3; ++rank) {
    const auto [owner, is_owner] = rpc::rpc_sync<&describe>(rank, number);
    CHECK(owner == rpc::WorkerInfo{"worker1", 1});
    CHECK(is_owner == (rank == 1));
    CHECK(rpc::rpc_sync<&pass_back>(rank, number) == number);
  }
  CHECK(number != rpc::remote<&sum>(1, 1, 2));
  CHECK(rpc::rpc_sync<&read_in_place>(1, number) == 3);
  CHECK(error_of<rpc::UsageError>([&] { number.local_value(); }).worker() == "worker1");
  CHECK_FAILS(number.with_local([](int64_t&) {}), rpc::UsageError, "lives on worker1");
  CHECK_FAILS(rpc::rpc_sync<&read_in_place>(2, number), rpc::RemoteError, "lives on worker1");
}

TEST_CASE("On its owner, a value is not taken for another type that travels alike",
          "[references]") {
  group();
  const rpc::RRef<std::deque<int64_t>> mistaken(
      rpc::make_rref(std::vector<int64_t>{1}).target().handle);
  CHECK_FAILS(mistaken.to_here(), rpc::ProtocolError, "another type");
  CHECK_FAILS(mistaken.to_here_async().get(), rpc::ProtocolError, "another type");
}

TEST_CASE("An empty reference can be sent and compared, and no more", "[references]") {
  group();
  CHECK_FALSE(rpc::rpc_sync<&pass_back>(1, Number()).valid());
  CHECK(Number() == Number());
  CHECK_FAILS(Number().to_here(), rpc::UsageError, "RRef is empty");
  CHECK_FAILS(Number().owner(), rpc::UsageError, "RRef is empty");
  CHECK_FAILS(Object().rpc_sync<&Tracked::value>(), rpc::UsageError, "RRef is empty");
}

TEST_CASE("A reference works on whichever worker it is passed to", "[references]") {
  group();
  const Form form = ANY_FORM;
  for (int owner = 0; owner < 3; ++owner) {
    for (int user = 0; user < 3; ++user) {
      CHECK(call<&fetch_number>(form, user, rpc::remote<&sum>(owner, owner, user)) == owner + user);
    }
  }
  CHECK(all_references_end());
}

TEST_CASE("References come back alone, in containers and inside referenced values",
          "[references]") {
  group();
  {
    const Form form = ANY_FORM;
    for (int owner = 0; owner < 3; ++owner) {
      const Number number = call<&make_on>(form, 1, owner, 5);
      CHECK(number.owner().rank == owner);
      CHECK(number.to_here() == 5);
    }
    const Directory directory = call<&make_directory>(form, 1);
    CHECK(directory.at("own").at(0).to_here() == 10);
    CHECK(directory.at("others").at(0).local_value() == 20);
    CHECK(directory.at("others").at(1).to_here() == 30);
  }
  CHECK(all_references_end());
}

TEST_CASE("The error of a failed creation comes from every fetch and method call",
          "[references][self_calls]") {
  group();
  const int owner = SELF_OR_PEER;
  const Number number = rpc::remote<&fail_with>(owner, "no value");
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK(error_of<rpc::RemoteError>([&] { number.to_here(); }).message() == "no value");
    CHECK_FAILS(number.to_here_async().get(), rpc::RemoteError, "std::out_of_range", "no value");
  }
  CHECK_FAILS(rpc::rpc_sync<&fetch_number>(2, number), rpc::RemoteError, "no value");
  CHECK_FAILS(rpc::rpc_sync<&read_in_place>(owner, number), rpc::RemoteError, "no value");

  const auto object = rpc::remote<Unbuildable>(owner);
  for (const Form form : kForms) {
    CHECK_FAILS(call_method<&Unbuildable::size>(form, object), rpc::RemoteError,
                "std::invalid_argument", "no parts", object.owner().name);
  }
}

TEST_CASE("A value lives while a third worker holds it, and is freed when that lets go",
          "[reference_counts]") {
  const rpc::Agent& agent = group().agent();
  const int owner = SELF_OR_PEER;
  rpc::rpc_sync<&keep>(2, rpc::remote<Tracked>(owner, 9));
  REQUIRE(eventually([&] { return agent.stats().held_rrefs == 0; }));
  CHECK(rpc::rpc_sync<&value_of_kept>(2) == 9);
  CHECK(rpc::rpc_sync<&live_objects>(owner) == 1);

  rpc::rpc_sync<&keep>(2, Object());
  CHECK(all_references_end());
}

TEST_CASE("A value lives while its only reference is in transit", "[reference_counts]") {
  group();
  std::vector<rpc::Future<int64_t>> ends;
  std::vector<int64_t> expected;
  for (int i = 0; i < 81; ++i) {
    ends.push_back(hand_on(rpc::remote<Tracked>(i % 3, i), {i / 3 % 3, i / 9 % 3, i / 27}));
    expected.push_back(i);
  }
  CHECK(rpc::wait_all(ends) == expected);
  CHECK(all_references_end());
}

TEST_CASE("A value whose reference is dropped before it exists is made and then freed",
          "[reference_counts]") {
  group();
  const Gate gate = Gate::make();
  rpc::remote<&value_after>(1, gate, 1);
  REQUIRE(reached(1, gate));
  rpc::rpc_sync<&open_gate>(1, gate);
  rpc::remote<Tracked>(1, 1);
  CHECK(all_references_end());
}

TEST_CASE("A reference in a reply that nobody reads is released", "[reference_counts]") {
  group();
  CHECK(rpc::rpc_async<&make_directory>(1).wait_for(kPatience));
  CHECK(all_references_end());
}

TEST_CASE("A handler's references are already confirmed by their owners", "[reference_counts]") {
  group();
  const Form form = ANY_FORM;
  for (int i = 0; i < 30; ++i) {
    CHECK(call<&all_confirmed>(form, i % 3,
                               std::vector{make_on(0, 1), make_on(1, 1), make_on(2, 1)}));
  }
}

}  // namespace
}  // namespace references
