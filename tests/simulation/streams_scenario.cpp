// Streams that are read to their end, read slowly, dropped, or cut off by a timeout.

#include <map>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace stream_schedules {

/// The reader has two batches, and the producer a third. A value of this size fills one.
constexpr int64_t kMostAhead = 4;
constexpr size_t kLargeText = 1U << 20U;

struct Plan {
  int64_t id;
  int64_t length;
  bool fails;
  bool is_large;
  bool is_slow;
};

struct Record {
  int producer = 0;
  int reader = 0;
  int64_t made = 0;
  int64_t read = 0;
  bool is_alive = false;
};

std::map<int64_t, Record> records;

class Life {
 public:
  explicit Life(int64_t id) : record_(records.at(id)) { record_.is_alive = true; }
  Life(const Life&) = delete;
  Life& operator=(const Life&) = delete;
  ~Life() { record_.is_alive = false; }

 private:
  Record& record_;
};

void pause_briefly() {
  schedule().sleep(2);
}

Stream<std::string> texts(Plan plan) {
  const Life life(plan.id);
  for (int64_t i = 0; i < plan.length; ++i) {
    if (plan.is_slow) {
      co_await rpc_async<&pause_briefly>(get_worker_info());
    }
    Record& record = records.at(plan.id);
    ++record.made;
    schedule().check(!plan.is_large || record.made <= record.read + kMostAhead,
                     "a producer runs only so far ahead");
    co_yield std::to_string(i) + std::string(plan.is_large ? kLargeText : 0, ' ');
  }
  if (plan.fails) {
    throw std::runtime_error("the planned failure");
  }
}

class Source {
 public:
  Stream<std::string> texts(Plan plan) {
    auto inner = stream_schedules::texts(plan);
    while (auto text = co_await inner.next()) {
      schedule().check(!std::exchange(is_busy_, true), "a stream's code has its object's turn");
      schedule().sleep(schedule().below(2));
      is_busy_ = false;
      co_yield std::move(*text);
    }
  }

 private:
  bool is_busy_ = false;
};

void read_one(Agent& agent, int rank, const RRef<Source>& source) {
  Schedule& run = schedule();
  const Plan plan{std::ssize(records), run.below(7), run.one_in(4), run.one_in(40), run.one_in(2)};
  const bool by_method = run.one_in(3);
  Record& record = records[plan.id] = {by_method ? source.owner().rank : run.any_rank(), rank};
  const Duration timeout = run.one_in(4) ? 1us + run.delays(8) : Duration::zero();
  const int64_t wanted = run.one_in(3) ? run.below(4) : plan.length + 1;
  bool has_ended = false;
  const Outcome outcome = attempt([&] {
    auto stream = by_method ? source.with_timeout(timeout).rpc_stream<&Source::texts>(plan)
                            : agent.rpc_stream<&texts>({record.producer, timeout}, plan);
    while (record.read < wanted && !has_ended) {
      const auto text = stream.next().get();
      has_ended = !text;
      run.check(has_ended || std::stol(*text) == record.read++, "values come in order, once each");
      run.sleep(run.below(2));
    }
  });
  run.check_end(outcome, {End::Value, End::Thrown, timeout > 0s ? End::Timeout : End::Value});
  if (has_ended || outcome.mentions("the planned failure")) {
    run.check(record.read == plan.length && has_ended != plan.fails,
              "the end or the error comes after all values");
  } else if (outcome.end == End::Value) {
    run.reach("a dropped stream");
  }
}

}  // namespace stream_schedules

void streams_scenario(Schedule& run) {
  using namespace stream_schedules;
  records.clear();
  run.start([](Setup& worker) {
    worker.registry.add<&texts, &pause_briefly, &Source::texts>().add_constructor<Source>();
  });
  run[0].publish("source", run[0].remote<Source>(run.any_rank()));
  std::vector<RRef<Source>> sources;
  sources.reserve(run.size());
  for (int rank = 0; rank < run.size(); ++rank) {
    sources.push_back(run[rank].lookup<RRef<Source>>("source"));
  }
  run[0].unpublish("source");
  run.start_faults();
  run.run_clients(1, [&](Agent& agent, int rank) {
    for (int left = 2; left > 0; --left) {
      read_one(agent, rank, sources[rank]);
    }
  });
  sources.clear();
  run.settle();
  for (const auto& [id, record] : records) {
    run.check(!record.is_alive, "a stream's locals are destroyed once it is dropped");
  }
  run.check_nothing_is_left();
  run.stop();
}

}  // namespace tensorcall::test
