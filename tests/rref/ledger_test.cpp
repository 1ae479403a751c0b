#include <algorithm>
#include <functional>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/rref/ledger.h>
#include <tensorcall/wire/pack.h>

#include "support/take_any.h"

namespace tensorcall::detail {
namespace {

constexpr Rank kWorkers = 4;

/// Workers' ledgers, joined by a network that delivers in any order.
class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed) {
    for (Rank rank = 0; rank < kWorkers; ++rank) {
      ledgers_.emplace_back(rank);
    }
  }

  void take_random_step() {
    const size_t choice = pick(10);
    if (choice == 0) {
      create();
    } else if (choice <= 3 && !holdings_.empty()) {
      share();
    } else if (choice <= 5 && !holdings_.empty()) {
      drop();
    } else if (!in_flight_.empty()) {
      deliver();
    }
  }

  /// The survivors hear of it one by one, among the other messages.
  void kill(Rank victim) {
    dead_ = victim;
    std::erase_if(holdings_, [&](const Holding& holding) { return holding.holder == victim; });
    for (Rank rank = 0; rank < kWorkers; ++rank) {
      send(rank, rank, [this, rank, victim] {
        aware_.insert(rank);
        ledgers_[rank].lose(victim);
      });
    }
  }

  void drop_everything() {
    while (!in_flight_.empty() || !holdings_.empty()) {
      if (holdings_.empty() || (!in_flight_.empty() && pick(2) == 0)) {
        deliver();
      } else {
        drop();
      }
    }
  }

  void require_nothing_left() const {
    for (Rank rank = 0; rank < kWorkers; ++rank) {
      if (rank != dead_) {
        REQUIRE(ledgers_[rank].owned() == 0);
        REQUIRE(ledgers_[rank].held() == 0);
      }
    }
    for (const auto& [ref, life] : lives_) {
      if (dead_ < 0) {
        REQUIRE(life.frees == 1);
        REQUIRE(life.outcomes == 1);
      }
    }
  }

 private:
  struct Holding {
    Rank holder;
    Claim claim;
  };
  struct Delivery {
    Rank from;
    Rank to;
    std::function<void()> arrive;
  };
  struct Life {
    /// Each copy that is held or in transit, with the workers whose death may cost it its value:
    /// those that it has passed through since the owner last confirmed it or an ancestor.
    std::map<Claim, std::set<Rank>> copies;
    int outcomes = 0;  // Times it was admitted or given up.
    int frees = 0;
  };

  size_t pick(size_t bound) { return random_() % bound; }
  Rank any_rank() { return static_cast<Rank>(pick(kWorkers)); }

  void create() {
    const Rank creator = any_rank();
    const Rank owner = any_rank();
    if (creator == dead_) {
      return;
    }
    const Claim claim = ledgers_[creator].create(owner);
    holdings_.push_back({creator, claim});
    lives_[claim.ref].copies[claim] = {creator};
    const bool is_lost = pick(8) == 0;
    if (!is_lost) {
      send(creator, owner, [this, claim, creator, owner] {
        if (ledgers_[owner].admit(claim.ref)) {
          ++lives_[claim.ref].outcomes;
          send(owner, creator, [this, claim, creator] { ledgers_[creator].confirm(claim); });
        }
      });
    }
    if (is_lost || pick(4) == 0) {  // The timeout races with the request and its answer.
      send(creator, creator, [this, claim, creator] { ledgers_[creator].abandon(claim); });
    } else if (aware_.contains(creator) && owner == dead_) {
      ledgers_[creator].abandon(claim);  // The call fails at once.
    }
    carry_out(creator);
  }

  void share() {
    const auto [from, claim] = holdings_[pick(holdings_.size())];
    const Rank to = any_rank();
    const SentClaim shared = ledgers_[from].share(claim, to);
    auto& copies = lives_[claim.ref].copies;
    copies[shared.claim] = shared.confirmed ? std::set<Rank>() : copies.at(claim);
    copies[shared.claim].insert(to);
    send(from, to, [this, shared, sender = from, to] {
      ledgers_[to].adopt(shared, sender);
      holdings_.push_back({to, shared.claim});
    });
    carry_out(from);
  }

  void drop() {
    const auto [holder, claim] = test::take_any(holdings_, random_);
    lives_[claim.ref].copies.erase(claim);
    ledgers_[holder].drop(claim);
    carry_out(holder);
  }

  void send(Rank from, Rank to, std::function<void()> arrive) {
    in_flight_.push_back({from, to, std::move(arrive)});
  }

  void deliver() {
    const Delivery delivery = test::take_any(in_flight_, random_);
    if (delivery.to != dead_ && !(delivery.from == dead_ && aware_.contains(delivery.to))) {
      delivery.arrive();
      carry_out(delivery.to);
    }
  }

  void carry_out(Rank rank) {
    const Ledger::Effects effects = ledgers_[rank].take_effects();
    for (const auto& sent : effects.notices) {
      send(rank, sent.first, [this, rank, to = sent.first, notice = sent.second] {
        auto& copies = lives_[notice.claim.ref].copies;
        if (notice.kind == RefNotice::Kind::Confirm && copies.contains(notice.claim)) {
          copies[notice.claim] = {to};
        }
        ledgers_[to].receive(rank, notice);
      });
    }
    for (const RefId& ref : effects.never_created) {
      REQUIRE(++lives_[ref].outcomes == 1);
    }
    for (const RefId& ref : effects.freed) {
      REQUIRE(ref.owner == rank);
      REQUIRE(++lives_[ref].frees == 1);
      for (const auto& [claim, depends_on] : lives_[ref].copies) {
        REQUIRE(depends_on.contains(dead_));
      }
    }
  }

  std::mt19937_64 random_;
  std::vector<Ledger> ledgers_;
  std::vector<Holding> holdings_;
  std::vector<Delivery> in_flight_;
  std::map<RefId, Life> lives_;
  Rank dead_ = -1;
  std::set<Rank> aware_;
};

}  // namespace

TEST_CASE("in any order of messages, a value is freed once and only after its last copy",
          "[references][reference_counts][timeouts]") {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    Simulation simulation(seed);
    for (int step = 0; step < 200; ++step) {
      simulation.take_random_step();
    }
    simulation.drop_everything();
    simulation.require_nothing_left();
  }
}

TEST_CASE("whenever a worker dies, the survivors free what it held and keep what they hold",
          "[peer_loss]") {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    Simulation simulation(seed);
    for (uint64_t step = 0; step < 200; ++step) {
      if (step == seed % 150) {
        simulation.kill(static_cast<Rank>(seed % kWorkers));
      }
      simulation.take_random_step();
    }
    simulation.drop_everything();
    simulation.require_nothing_left();
  }
}

TEST_CASE("a request that arrives after it was abandoned does not bring the value back",
          "[timeouts]") {
  Ledger owner(1);
  const Claim claim = Ledger(0).create(1);
  owner.receive(0, {RefNotice::Kind::Abandon, claim});
  owner.receive(0, {RefNotice::Kind::Release, claim});
  CHECK(owner.take_effects().never_created == std::vector{claim.ref});
  CHECK_FALSE(owner.admit(claim.ref));
  CHECK(owner.owned() == 0);
}

TEST_CASE("a sent claim is no longer than a receiver allows for a reference's one byte",
          "[bad_messages]") {
  const SentClaim shared{Ledger(kMaxRanks - 1).create(kMaxRanks - 1), true};
  CHECK(pack(shared).size() < kAttachmentBytesPerByte);
}

}  // namespace tensorcall::detail
