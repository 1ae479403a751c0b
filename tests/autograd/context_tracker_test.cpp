// The state machine that closes contexts alone, with its messages delivered in random orders.

#include <random>
#include <set>
#include <variant>

#include <tensorcall/autograd/context_tracker.h>
#include <tensorcall/wire/pack.h>

#include "catch_and_torch.h"
#include "support/take_any.h"

namespace tensorcall::test::closing {
namespace {

using detail::ContextTracker;
using detail::Rank;

constexpr Rank kRanks = 4;

TEST_CASE("In any order of calls and notices, a context closes everywhere, once, and not early",
          "[contexts][lost_messages]") {
  struct InFlight {
    Rank from;
    Rank to;
    /// A call in a context, or a notice.
    std::variant<uint64_t, ContextTracker::Notice> content;
  };
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<ContextTracker> trackers;
    trackers.reserve(kRanks);
    for (Rank rank = 0; rank < kRanks; ++rank) {
      trackers.emplace_back(rank);
    }
    std::vector<uint64_t> to_close;
    std::vector<InFlight> in_flight;
    std::set<std::pair<Rank, uint64_t>> open;
    std::set<std::pair<Rank, uint64_t>> closed;
    bool reopened = false;
    bool closed_early = false;

    for (int event = 0; event < 300 || !in_flight.empty() || !to_close.empty(); ++event) {
      const auto rank = static_cast<Rank>(random() % kRanks);
      const auto choice = random() % 8;
      if (choice == 0 && event < 300) {
        open.emplace(rank, to_close.emplace_back(trackers[rank].open()));
      } else if (choice == 1 && !to_close.empty()) {
        const uint64_t context = take_any(to_close, random);
        trackers[detail::creator_of(context)].close(context);
      } else if (choice < 5 && event < 300 && !open.empty()) {
        const auto [from, context] = *std::next(open.begin(), std::ssize(open) * rank / kRanks);
        const auto to = static_cast<Rank>(random() % kRanks);
        trackers[from].note_sent(context, to);
        in_flight.push_back({from, to, context});
      } else if (!in_flight.empty()) {
        const auto [from, to, content] = take_any(in_flight, random);
        if (const auto* context = std::get_if<uint64_t>(&content); context == nullptr) {
          trackers[to].receive(from, std::get<ContextTracker::Notice>(content));
        } else if (trackers[to].note_received(*context, from)) {
          reopened = reopened || closed.contains({to, *context});
          open.emplace(to, *context);
        } else {
          closed_early = closed_early || std::ranges::count(to_close, *context) != 0;
        }
      }
      for (Rank from = 0; from < kRanks; ++from) {
        const ContextTracker::Effects effects = trackers[from].take_effects();
        for (const auto& [to, notice] : effects.notices) {
          in_flight.push_back({from, to, notice});
        }
        for (const uint64_t context : effects.closed) {
          closed_early = closed_early || std::ranges::count(to_close, context) != 0;
          open.erase({from, context});
          closed.emplace(from, context);
        }
      }
    }
    REQUIRE(open.empty());
    REQUIRE_FALSE(reopened);
    REQUIRE_FALSE(closed_early);
    for (const ContextTracker& tracker : trackers) {
      REQUIRE(tracker.closed_ranges() < kRanks);  // That is one for each other worker.
    }
  }
}

enum class Order : uint8_t { OldestFirst, NewestFirst, EverySecondFirst, Random };

/// Rank 0 opens contexts that reach ranks 1 and 2 in turn, and closes them all.
struct MassClosing {
  MassClosing(size_t count, Order order) {
    std::vector<uint64_t> contexts(count);
    for (size_t i = 0; i < count; ++i) {
      contexts[i] = open(static_cast<Rank>(1 + i % 2));
    }
    open(1);  // This one stays open, so that no notice can say that all have closed.
    if (order == Order::NewestFirst) {
      std::ranges::reverse(contexts);
    } else if (order == Order::EverySecondFirst) {
      std::ranges::stable_partition(contexts,
                                    [](uint64_t id) { return (id >> detail::kRankBits) % 2 == 1; });
    } else if (order == Order::Random) {
      std::ranges::shuffle(contexts, std::mt19937(count));
    }
    for (const uint64_t context : contexts) {
      trackers[0].close(context);
      for (const auto& [to, notice] : trackers[0].take_effects().notices) {
        bytes += detail::pack(notice).size();
        trackers.at(to).receive(0, notice);
        closed += trackers.at(to).take_effects().closed.size();
      }
    }
  }

  uint64_t open(Rank reached) {
    const uint64_t context = trackers[0].open();
    trackers[0].note_sent(context, reached);
    trackers.at(reached).note_received(context, 0);
    return context;
  }

  std::array<ContextTracker, 3> trackers{ContextTracker(0), ContextTracker(1), ContextTracker(2)};
  size_t bytes = 0;
  size_t closed = 0;
};

TEST_CASE("Closing ten times the contexts takes about ten times the bytes, in any order",
          "[contexts]") {
  const Order order =
      GENERATE(Order::OldestFirst, Order::NewestFirst, Order::EverySecondFirst, Order::Random);
  const MassClosing few(1'000, order);
  const MassClosing many(10'000, order);
  CHECK(many.closed == 10'000);
  CHECK(many.bytes <= 11 * few.bytes);
  CHECK(many.trackers[1].closed_ranges() == 1);
  CHECK(many.trackers[2].closed_ranges() == 1);
}

}  // namespace
}  // namespace tensorcall::test::closing
