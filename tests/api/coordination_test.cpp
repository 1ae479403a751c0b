#include "api/user.h"

namespace user {
namespace {

rpc::Stream<int64_t> count_to(int64_t end) {
  for (int64_t i = 1; i <= end; ++i) {
    co_yield i;
  }
}

struct Speaker {
  rpc::Stream<std::string> say() const { co_yield word; }
  std::string word = "hello";
};

TEST_CASE("API: streams", "[api]") {
  const Solo solo(rpc::Registry().add<&count_to, &Speaker::say>().add_constructor<Speaker>());
  STATIC_REQUIRE(std::is_same_v<rpc::Stream<int>::value_type, int>);
  STATIC_REQUIRE(std::ranges::input_range<rpc::Stream<int>>);
  REQUIRE_FALSE(rpc::Stream<int>().valid());

  int64_t total = 0;
  for (const int64_t value : rpc::rpc_stream<&count_to>("solo", 3)) {
    total += value;
  }
  REQUIRE(total == 6);
  REQUIRE(solo.agent.rpc_stream<&count_to>({"solo", 1min}, 1).next().get() == 1);

  rpc::Stream<std::string> words = rpc::remote<Speaker>(0).rpc_stream<&Speaker::say>();
  rpc::Stream<std::string>::iterator word = words.begin();
  const rpc::Stream<std::string>::iterator::value_type first = *word;
  STATIC_REQUIRE(std::is_signed_v<rpc::Stream<std::string>::iterator::difference_type>);
  word++;
  REQUIRE((first == "hello" && word == words.end()));
}

TEST_CASE("API: queues and names", "[api]") {
  const Solo solo;
  STATIC_REQUIRE(std::is_same_v<rpc::Queue<int>::value_type, int>);
  REQUIRE_FALSE(rpc::Queue<int>().valid());

  const rpc::Queue<int> queue(/*capacity=*/3);
  rpc::publish("numbers", queue);
  solo.agent.publish("seven", rpc::make_rref(7));
  REQUIRE(rpc::lookup<rpc::Queue<int>>("numbers") == queue.with_timeout(1min));
  REQUIRE(solo.agent.lookup<rpc::RRef<int>>("seven", 1min).to_here() == 7);
  REQUIRE(rpc::wait_for_worker("solo") == solo.agent.wait_for_worker("solo", 1min));

  queue.push(1);
  queue.push(2, 1min);
  queue.push_async(3).get();
  const rpc::Stats stats = solo.agent.stats();
  const rpc::QueueStats& shown = stats.queues.at(0);
  REQUIRE((shown.name == "numbers" && shown.size == queue.size() && shown.capacity == 3));
  REQUIRE((shown.waiting_pushes + shown.waiting_pops == 0 && !shown.closed));
  REQUIRE((stats.names.size() == 2 && stats.open_streams == 0));
  rpc::unpublish("numbers");
  solo.agent.unpublish("seven");

  queue.close();
  REQUIRE(queue.pop() + queue.pop(1min) + queue.pop_async().get() == 6);
  REQUIRE_THROWS_AS(queue.pop(), rpc::QueueClosedError);
  REQUIRE_FALSE(rpc::may_have_been_stored(rpc::QueueClosedError("closed")));
  REQUIRE(solo.agent.make_queue<int>(1).owner().name == "solo");
}

TEST_CASE("API: broadcast and wait_any", "[api]") {
  const Solo solo(rpc::Registry().add<&scale>());
  const auto replies = rpc::broadcast<&scale>(rpc::get_workers(), at::ones({}), 2);
  REQUIRE(replies.at(rpc::wait_any(replies)).get().item<int>() == 2);
  REQUIRE(rpc::wait_any(solo.agent.broadcast<&scale>({"solo"}, at::ones({}), 2), 1min) == 0);
}

}  // namespace
}  // namespace user
