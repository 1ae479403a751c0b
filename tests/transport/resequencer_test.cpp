#include <algorithm>
#include <map>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/transport/link/resequencer.h>

namespace tensorcall::detail {

TEST_CASE("each lane keeps its order however link and pipe interleave", "[turns]") {
  constexpr uint64_t kMessages = 60;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    std::map<uint64_t, std::vector<uint64_t>> sent;
    std::map<uint64_t, std::vector<uint64_t>> delivered;
    Resequencer resequencer([&](const Message& message) {
      delivered[message.header.lane].push_back(message.header.id);
    });

    std::deque<std::function<void()>> link;
    std::deque<std::function<void()>> pipe;
    for (uint64_t id = 1; id <= kMessages; ++id) {
      const Header header{.id = id, .lane = 1 + random() % 3};
      sent[header.lane].push_back(id);
      if (random() % 3 == 0) {
        link.emplace_back([&, header] { resequencer.on_placeholder(header.lane, header.id); });
        pipe.emplace_back([&, header] { resequencer.on_bulk_message(header.id, {header}); });
      } else {
        link.emplace_back([&, header] { resequencer.on_link_message({header}); });
      }
    }
    std::ranges::shuffle(pipe, random);  // Threads can reach the pipe in another order.
    while (!link.empty() || !pipe.empty()) {
      auto& way = pipe.empty() || (!link.empty() && random() % 2 == 0) ? link : pipe;
      way.front()();
      way.pop_front();
    }
    REQUIRE(delivered == sent);
  }
}

TEST_CASE("a large message holds back only its own lane", "[traffic]") {
  std::vector<uint64_t> delivered;
  Resequencer resequencer([&](const Message& message) { delivered.push_back(message.header.id); });
  resequencer.on_placeholder(5, 100);
  resequencer.on_link_message({{.id = 2, .lane = 5}});
  resequencer.on_link_message({{.id = 3, .lane = 6}});
  resequencer.on_link_message({{.id = 4, .lane = 0}});
  CHECK((delivered == std::vector<uint64_t>{3, 4}));
  resequencer.on_bulk_message(100, {{.id = 1, .lane = 5}});
  CHECK((delivered == std::vector<uint64_t>{3, 4, 1, 2}));
}

}  // namespace tensorcall::detail
