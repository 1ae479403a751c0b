// The state machine of a backward pass alone, with its messages delivered in random orders.

#include <deque>
#include <random>
#include <set>

#include <tensorcall/autograd/pass.h>

#include "autograd/workers.h"
#include "support/take_any.h"

namespace tensorcall::test {
namespace {

using detail::Pass;
using detail::Rank;
using detail::Tape;

constexpr Rank kRanks = 4;

/// One context on all ranks, and one pass that rank 0 starts.
class PassSimulation {
 public:
  explicit PassSimulation(unsigned seed, uint64_t window_bytes = UINT64_MAX) : random_(seed) {
    for (Rank rank = 0; rank < kRanks; ++rank) {
      passes.emplace_back(tapes.emplace_back(std::make_shared<Tape>()), rank, 0,
                          detail::NestedPass(), window_bytes);
    }
  }

  Tensor send(Rank from, Rank to, const Tensor& tensor) {
    Tensor received = tensor.detach().clone();
    Tape::adopt(tapes[to], received, {from, tapes[from]->record({tensor})});
    return received;
  }

  /// Goes on until nothing is left to do. `after_each_event` may interfere.
  void run(const Tensor& root, const std::function<void()>& after_each_event) {
    const torch::NoGradGuard no_grad;
    passes[0].start(detail::Roots::of({root}), false);
    while (collect()) {
      if (Pass& pass = passes[random_() % kRanks]; pass.runnable()) {
        pass.step();
      } else if (!in_flight_.empty()) {
        auto [from, envelope] = take_any(in_flight_, random_);
        // A worker forgets a pass that has succeeded, so only a failure may come after that.
        REQUIRE((!passes[envelope.to].succeeded() ||
                 std::holds_alternative<Pass::Failed>(envelope.message)));
        passes[envelope.to].receive(from, std::move(envelope.message));
        reached.insert(envelope.to);
        ++delivered;
      }
      after_each_event();
    }
  }

  std::vector<std::shared_ptr<Tape>> tapes;
  std::deque<Pass> passes;
  std::set<Rank> reached{0};
  int delivered = 0;

 private:
  bool collect() {
    bool runnable = false;
    for (Rank rank = 0; rank < kRanks; ++rank) {
      passes[rank].report_progress();
      for (Pass::Envelope& envelope : passes[rank].take_outbox()) {
        in_flight_.emplace_back(rank, std::move(envelope));
      }
      runnable = runnable || passes[rank].runnable();
    }
    return runnable || !in_flight_.empty();
  }

  std::mt19937 random_;
  std::vector<std::pair<Rank, Pass::Envelope>> in_flight_;
};

using Move = std::function<Tensor(Rank from, Rank to, const Tensor&)>;

/// Starts from one leaf on each rank, and combines earlier values on random ranks. The seed also
/// says whether the values have hooks, which wait for the end of the marking, and whether some are
/// sent and never used.
Tensor tangle(unsigned seed, const std::vector<Tensor>& leaves, const Move& move) {
  std::mt19937 random(seed);
  std::deque<std::pair<Rank, Tensor>> made;
  for (Rank rank = 0; rank < kRanks; ++rank) {
    made.emplace_back(rank, leaves[rank]);
  }
  for (int i = 0; i < 12; ++i) {
    const auto here = static_cast<Rank>(random() % kRanks);
    const auto [a_rank, a] = made.back();
    const auto [b_rank, b] = made[random() % made.size()];
    const Tensor value = move(a_rank, here, a).sin() + (b_rank == here ? b : move(b_rank, here, b));
    if (seed % 3 == 0) {
      value.register_hook([](const Tensor& g) { return g.tanh(); });
    }
    if (seed % 5 == 0 && random() % 4 == 0) {
      move(here, (here + 1) % kRanks, value);
    }
    made.emplace_back(here, value);
  }
  return move(made.back().first, 0, made.back().second).sum();
}

std::vector<Tensor> a_leaf_for_each_rank() {
  return {leaf({0.1}), leaf({0.2}), leaf({0.3}), leaf({0.4})};
}

}  // namespace

TEST_CASE("A pass gives the same gradients in any order of its messages", "[backward]") {
  // With the small window, each gradient holds its sender up.
  const uint64_t window_bytes = GENERATE(UINT64_MAX, uint64_t{1});
  for (unsigned seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    const std::vector<Tensor> leaves = a_leaf_for_each_rank();
    tangle(seed, leaves, [](Rank, Rank, const Tensor& x) { return x.clone(); }).backward();

    PassSimulation simulation(seed, window_bytes);
    const auto complete = [&] {
      Rank rank = 0;
      return std::ranges::all_of(leaves, [&](const Tensor& x) {
        const Tensor actual = simulation.tapes[rank++]->gradient(x);
        return x.grad().defined() ? same(actual, x.grad()) : !actual.defined();
      });
    };
    bool returned_early = false;
    simulation.run(tangle(seed, leaves, std::bind_front(&PassSimulation::send, &simulation)), [&] {
      returned_early = returned_early || (simulation.passes[0].over() && !complete());
    });
    REQUIRE_FALSE(returned_early);
    for (const Rank rank : simulation.reached) {
      REQUIRE(simulation.passes[rank].succeeded());
    }
  }
}

TEST_CASE("A failure at any moment ends the pass on every worker that it reached",
          "[backward_errors]") {
  int failures = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    PassSimulation simulation(seed);
    const auto culprit = static_cast<Rank>(seed % kRanks);
    int events_left = static_cast<int>(seed / kRanks);
    bool failed = false;
    const Move send = std::bind_front(&PassSimulation::send, &simulation);
    simulation.run(tangle(seed, a_leaf_for_each_rank(), send), [&] {
      Pass& pass = simulation.passes[culprit];
      if (--events_left < 0 && simulation.reached.contains(culprit) && !pass.over()) {
        pass.fail({culprit, {detail::ErrorKind::Remote, "it broke"}});
        failed = true;
      }
    });
    const auto& failure = simulation.passes[0].failure();
    REQUIRE(failure.has_value() == failed);
    REQUIRE((!failed || failure->worker == culprit));
    for (const Rank rank : simulation.reached) {
      REQUIRE(simulation.passes[rank].over());
    }
    failures += static_cast<int>(failed);
  }
  CHECK(failures > 250);
}

TEST_CASE("The messages of a residual chain grow in proportion to its calls", "[backward]") {
  const int calls = GENERATE(20, 200);
  PassSimulation simulation(1);
  Tensor y = leaf({1});
  for (int i = 0; i < calls; ++i) {
    y = y + simulation.send(1, 0, simulation.send(0, 1, y).sin());
  }
  simulation.run(y.sum(), [] {});
  CHECK(simulation.passes[0].succeeded());
  // A gradient for each crossing, a mark each way, one report and one Finished.
  CHECK(simulation.delivered == 2 * calls + 4);
}

TEST_CASE("A gradient leaves before any report, unless a user's code lies on its way",
          "[backward]") {
  PassSimulation simulation(1);
  const Tensor y = simulation.send(1, 0, simulation.send(0, 1, leaf({1, 2})).sin()).cos();
  const bool has_hook = GENERATE(false, true);
  if (has_hook) {
    y.register_hook([](const Tensor&) {});
  }
  const Tensor root = y.sum();
  const torch::NoGradGuard no_grad;
  Pass& pass = simulation.passes[0];
  for (pass.start(detail::Roots::of({root}), false); pass.runnable();) {
    pass.step();
  }
  REQUIRE(pass.outbox().size() == (has_hook ? 1 : 2));
  CHECK(std::holds_alternative<Pass::Gradient>(pass.outbox().back().message) == !has_hook);
}

TEST_CASE("A worker waits for the gradient of a view that was made with gradients off",
          "[backward]") {
  for (unsigned seed = 0; seed < 50; ++seed) {
    PassSimulation simulation(seed, /*window_bytes=*/1);
    const Tensor x = leaf({1, 2});
    const auto cut_view = [&] {
      const torch::NoGradGuard no_grad;
      return x.view({2});
    };
    REQUIRE(cut_view().requires_grad());
    const Tensor y = simulation.send(1, 0, cut_view()) +
                     simulation.send(2, 0, simulation.send(0, 2, cut_view()));
    simulation.run((y * x).sum(), [] {});
    REQUIRE(simulation.passes[0].succeeded());
    REQUIRE(same(simulation.tapes[0]->gradient(x), values({2, 4})));
  }
}

TEST_CASE("A node that a later mark can reach waits for it, and the sum has the same bits",
          "[backward]") {
  std::set<double> results;
  for (unsigned seed = 0; seed < 100; ++seed) {
    PassSimulation simulation(seed);
    const Tensor x = leaf({1});
    const Tensor shared = x * 1;
    const Tensor echoed = simulation.send(1, 0, simulation.send(0, 1, shared) * 3);
    // The 1 is lost unless the two large terms meet first.
    const Tensor small = shared * 1;
    const Tensor large = shared * 1e30;
    simulation.run((echoed + small + large + shared * -1e30).sum(), [] {});
    REQUIRE(simulation.passes[0].succeeded());
    results.insert(simulation.tapes[0]->gradient(x).item<double>());
  }
  CHECK(results == std::set{4.0});
}

TEST_CASE("A worker sends no more than a window of gradients that another has yet to start on",
          "[backward]") {
  constexpr int kInWindow = 4;
  const Tensor x = leaf({1, 2});
  PassSimulation simulation(1, kInWindow * x.nbytes());
  std::vector<Tensor> received;
  std::generate_n(std::back_inserter(received), 5 * kInWindow,
                  [&] { return simulation.send(1, 0, x); });
  int started = 0;
  int sent = 0;
  int most_ahead = 0;
  for (const Tensor& tensor : received) {
    tensor.register_hook(
        [&](const Tensor&) { most_ahead = std::max(most_ahead, ++sent - started); });
  }
  Pass& sender = simulation.passes[0];
  Pass& receiver = simulation.passes[1];
  const Tensor root = at::stack(received).sum();
  const torch::NoGradGuard no_grad;
  sender.start(detail::Roots::of({root}), false);
  // The receiver takes a step only when the sender can take none.
  while (!sender.over()) {
    for (const Rank rank : {0, 1}) {
      simulation.passes[rank].report_progress();
      for (Pass::Envelope& envelope : simulation.passes[rank].take_outbox()) {
        simulation.passes[envelope.to].receive(rank, std::move(envelope.message));
      }
    }
    if (sender.runnable()) {
      sender.step();
    } else if (receiver.runnable()) {
      receiver.step();
      ++started;
    }
  }
  CHECK(sender.succeeded());
  CHECK(most_ahead == kInWindow);
  CHECK(same(simulation.tapes[1]->gradient(x), values({20, 20})));
}

TEST_CASE("Messages that do not fit the graph fail the pass", "[backward_errors]") {
  PassSimulation simulation(1);
  simulation.send(1, 0, leaf({1, 2}) * 2);
  simulation.send(1, 0, leaf({3}));
  const torch::NoGradGuard no_grad;
  Pass& pass = simulation.passes[1];
  pass.receive(0, Pass::Mark{1, false, {0}});
  const auto [message, cause] = GENERATE(table<Pass::Message, std::string>({
      {Pass::Mark{2, false, {2}}, "never sent"},
      {Pass::Mark{2, false, {0}}, "twice"},
      {Pass::Gradient{1, values({1, 1})}, "nothing waits for"},
      {Pass::Gradient{0, values({1, 1, 1})}, "shape"},
      {Pass::Marked{}, "did not start"},
      {Pass::Finished{}, "did not start"},
      {Pass::Credit{1}, "never sent"},
  }));
  pass.receive(0, message);
  pass.receive(0, Pass::MarkingOver{});
  while (pass.runnable()) {
    pass.step();
  }
  REQUIRE(pass.failure());
  CHECK_THAT(pass.failure()->failure.message, Catch::Matchers::ContainsSubstring(cause));
}

TEST_CASE("A tape of very many sends is freed without overflowing the stack", "[contexts]") {
  const Tensor x = leaf({1});
  auto tape = std::make_unique<Tape>();
  for (int i = 0; i < 200'000; ++i) {
    tape->record({x});
  }
  tape.reset();
  CHECK(x.use_count() == 1);
}

}  // namespace tensorcall::test
