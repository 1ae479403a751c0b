// The state machine that closes contexts alone, with its messages delivered in random orders.

#include <random>
#include <set>
#include <variant>

#include <tensorcall/autograd/roster.h>

#include "catch_and_torch.h"
#include "support/take_any.h"

namespace tensorcall::test::closing {
namespace {

using detail::Rank;
using detail::Roster;

constexpr Rank kRanks = 4;

TEST_CASE("In any order of calls and notices, a context closes everywhere, once, and not early",
          "[GRAD-16][FAULT-5]") {
  struct InFlight {
    Rank from;
    Rank to;
    /// A call in a context, or a notice.
    std::variant<uint64_t, Roster::Notice> content;
  };
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<Roster> rosters;
    rosters.reserve(kRanks);
    for (Rank rank = 0; rank < kRanks; ++rank) {
      rosters.emplace_back(rank);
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
        open.emplace(rank, to_close.emplace_back(rosters[rank].open()));
      } else if (choice == 1 && !to_close.empty()) {
        const uint64_t context = take_any(to_close, random);
        rosters[detail::creator_of(context)].close(context);
      } else if (choice < 5 && event < 300 && !open.empty()) {
        const auto [from, context] = *std::next(open.begin(), std::ssize(open) * rank / kRanks);
        const auto to = static_cast<Rank>(random() % kRanks);
        rosters[from].note_sent(context, to);
        in_flight.push_back({from, to, context});
      } else if (!in_flight.empty()) {
        const auto [from, to, content] = take_any(in_flight, random);
        if (const auto* context = std::get_if<uint64_t>(&content); context == nullptr) {
          rosters[to].receive(from, std::get<Roster::Notice>(content));
        } else if (rosters[to].note_received(*context, from)) {
          reopened = reopened || closed.contains({to, *context});
          open.emplace(to, *context);
        } else {
          closed_early = closed_early || std::ranges::count(to_close, *context) != 0;
        }
      }
      for (Rank from = 0; from < kRanks; ++from) {
        const Roster::Effects effects = rosters[from].take_effects();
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
  }
}

}  // namespace
}  // namespace tensorcall::test::closing
