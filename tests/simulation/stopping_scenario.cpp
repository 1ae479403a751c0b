// Workers that ask to stop while work that nobody waits for still moves among them.

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace stopping {

/// How many chains of work have started and have not reached their last hop.
int unfinished = 0;

void hop(int hops_left);

/// Goes on with a chain when the last reference to it is gone.
class Parting {
 public:
  explicit Parting(int hops_left) : hops_left_(hops_left) {}
  Parting(const Parting&) = delete;
  Parting& operator=(const Parting&) = delete;
  ~Parting() { hop(hops_left_); }

 private:
  int hops_left_;
};

void nothing() {}

Future<void> hop_after_await(int hops_left) {
  co_await rpc_async<&nothing>(schedule().any_rank());
  hop(hops_left);
}

void send_on(const AgentView& agent, int hops_left) {
  const int to = schedule().any_rank();
  switch (schedule().below(5)) {
    case 0:
      agent.rpc_async<&hop>(to, hops_left);
      break;
    case 1:
      agent.remote<&hop>(to, hops_left);
      break;
    case 2:
      agent.rpc_async<&hop_after_await>(to, hops_left);
      break;
    case 3:
      agent.remote<Parting>(to, hops_left);
      break;
    default:
      agent.rpc_async<&nothing>(to).then([hops_left](const Future<void>&) { hop(hops_left); });
  }
}

void hop(int hops_left) {
  Schedule& run = schedule();
  run.sleep(3);
  if (hops_left == 0) {
    --unfinished;
    return;
  }
  const Outcome outcome = attempt([&] { send_on(current_agent(), hops_left - 1); });
  run.check(outcome.end == End::Value || run.has_losses(),
            "a worker serves until no work is left, yet " + outcome.text);
}

}  // namespace stopping

void stopping_scenario(Schedule& run) {
  using namespace stopping;
  run.start([](Setup& worker) {
    worker.registry.add_constructor<Parting, int>().add<&hop, &nothing, &hop_after_await>();
  });
  unfinished = 0;
  run.start_faults();
  const bool gathers = run.one_in(2);
  run.run_clients(1, [&](Agent& agent, int rank) {
    const Outcome outcome = attempt([&] {
      if (run.one_in(2)) {
        ++unfinished;
        send_on(agent, run.below(8));
      }
      if (gathers) {
        const std::vector<int> ranks = agent.all_gather(rank);
        run.check(std::ranges::equal(ranks, std::views::iota(0, run.size())),
                  "an all-gather gives every member's value, by rank");
      }
    });
    run.check_end(outcome, {End::Value});
  });
  if (unfinished > 0) {
    run.reach("work that outlasts the clients");
  }
  run.stop([&] {
    run.check(run.has_losses() || unfinished == 0, "no worker stops while work is left anywhere");
  });
}

}  // namespace tensorcall::test
