// Workers race to publish one queue, and then push and pop with timeouts and cancellations.

#include <map>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace queue_schedules {

enum class Pushed : uint8_t { Stored, NotStored, Unknown };

struct Books {
  std::map<int64_t, Pushed> pushed;
  std::multiset<int64_t> popped;
  int64_t last_item = 0;
};

Queue<int64_t> impatient(const Queue<int64_t>& queue) {
  Schedule& run = schedule();
  return queue.with_timeout(1us + run.delays(run.one_in(2) ? 3 : 30));
}

template <class T>
T wait_or_cancel(const Future<T>& call) {
  Schedule& run = schedule();
  if (run.one_in(3) && !call.wait_for(run.delays(3))) {
    call.cancel();
  }
  return call.get();
}

void push_one(const Queue<int64_t>& queue, Books& books) {
  const int64_t item = ++books.last_item;
  Pushed pushed = Pushed::Stored;
  const Outcome outcome = attempt([&] {
    try {
      wait_or_cancel(impatient(queue).push_async(item));
    } catch (const Error& error) {
      pushed = may_have_been_stored(error) ? Pushed::Unknown : Pushed::NotStored;
      throw;
    }
  });
  books.pushed[item] = pushed;
  schedule().check_end(outcome, {End::Value, End::Timeout, End::Cancelled});
  if (pushed == Pushed::NotStored) {
    schedule().reach("a push that was withdrawn");
  }
}

void pop_one(const Queue<int64_t>& queue, Books& books) {
  schedule().check_end(
      attempt([&] { books.popped.insert(wait_or_cancel(impatient(queue).pop_async())); }),
      {End::Value, End::Timeout, End::Cancelled});
}

}  // namespace queue_schedules

void queues_scenario(Schedule& run) {
  using namespace queue_schedules;
  run.start([](Setup& /*worker*/) {});
  const int capacity = 1 + run.below(3);
  std::vector<int> publishers;
  std::vector<Queue<int64_t>> queues(run.size());
  run.run_clients(1, [&](Agent& agent, int rank) {
    run.sleep(run.below(3));
    const Outcome outcome =
        attempt([&] { agent.publish("q", agent.make_queue<int64_t>(capacity)); });
    run.check_end(outcome, {End::Value, End::Misuse});
    if (outcome.end == End::Value) {
      publishers.push_back(rank);
    }
    queues[rank] = agent.lookup<Queue<int64_t>>("q");
  });
  run.check(publishers.size() == 1, "of those who claim a name, one gets it");
  const int owner = publishers.at(0);
  run[owner].unpublish("q");

  Books books;
  run.start_faults();
  run.run_clients(2, [&](Agent& /*agent*/, int rank) {
    for (int left = 3; left > 0; --left) {
      run.one_in(2) ? push_one(queues[rank], books) : pop_one(queues[rank], books);
    }
  });
  run.settle();

  if (!run.is_dead(owner)) {
    run.check(std::cmp_less_equal(queues[owner].size(), capacity), "a queue keeps to its capacity");
    queues[owner].close();
    const Outcome drained = attempt([&] {
      for (;;) {
        books.popped.insert(queues[owner].pop());
      }
    });
    run.check(drained.mentions("closed and empty"), "a closed queue ends, whoever has died");
  }
  for (const auto& [item, pushed] : books.pushed) {
    const size_t times = books.popped.count(item);
    run.check(times <= (pushed == Pushed::NotStored ? 0 : 1),
              "no item comes twice, or after a refusal");
    run.check(times == 1 || pushed != Pushed::Stored || run.has_losses(), "a stored item arrives");
  }
  queues.clear();
  run.settle();
  run.check_nothing_is_left();
  run.stop();
}

}  // namespace tensorcall::test
