// Callers that outrun their callees, through windows that hold only a few messages.

#include <deque>
#include <map>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace flow_control {

// This is the smallest window that a worker takes. A message counts as at least 4 KiB.
constexpr int kCallsInWindow = 16;
constexpr uint64_t kWindowBytes = kCallsInWindow * 4096;
constexpr int64_t kLargeSize = 8200;

struct Call {
  int from;
  int to;
  bool is_large;
  bool has_large_reply;
  bool is_timed;
  Future<at::Tensor> future = {};
  bool is_cancelled = false;
  bool has_run = false;
};

std::deque<Call> all;
/// The handlers that have started and not finished, by caller, callee and window.
std::map<std::tuple<int, int, bool>, int> running;

std::map<int64_t, Promise<at::Tensor>> unanswered;
bool is_answering = false;

void answer_in_bursts() {
  Schedule& run = schedule();
  while (!unanswered.empty()) {
    run.sleep(8);
    for (int left = 1 + run.below(std::ssize(unanswered)); left > 0; --left) {
      const auto entry =
          unanswered.extract(std::next(unanswered.begin(), run.below(std::ssize(unanswered))));
      const Call& call = all[entry.key()];
      --running[{call.from, call.to, call.is_large}];
      entry.mapped().set_value(
          at::full({call.has_large_reply ? kLargeSize : 1}, entry.key(), at::kLong));
    }
  }
  is_answering = false;
}

/// Gives its pool thread back at once, so only the window bounds how many of these run.
Future<at::Tensor> serve(int64_t id, at::Tensor /*load*/) {
  Schedule& run = schedule();
  Call& call = all.at(id);
  run.check(!std::exchange(call.has_run, true), "a handler runs at most once");
  int& count = running[{call.from, call.to, call.is_large}];
  const int most = call.is_large ? 1 : kCallsInWindow;
  run.check(++count <= most, "a caller's unfinished calls fit in its window");
  if (count == kCallsInWindow) {
    run.reach("a full window");
  }
  const Promise<at::Tensor> reply;
  unanswered.emplace(id, reply);
  if (!std::exchange(is_answering, true)) {
    std::thread(&answer_in_bursts).detach();
  }
  return reply.get_future();
}

void make_call(Agent& agent, int rank, int to) {
  Schedule& run = schedule();
  const int64_t id = std::ssize(all);
  Call& call = all.emplace_back(Call{rank, to, run.one_in(16), run.one_in(16), run.one_in(8)});
  const Target target(to, call.is_timed ? 1us + run.delays(4) : 0us);
  const at::Tensor load = call.is_large ? at::zeros({kLargeSize}, at::kLong) : at::Tensor();
  const Outcome sending = attempt([&] { call.future = agent.rpc_async<&serve>(target, id, load); });
  run.check_end(sending, {End::Value}, run.is_cut(rank, to));
  if (call.future.valid() && run.one_in(16)) {
    call.is_cancelled = call.future.cancel();
  }
}

void check_result(int64_t id) {
  Schedule& run = schedule();
  const Call& call = all[id];
  const Outcome outcome = attempt([&] {
    run.check(*call.future.get().const_data_ptr<int64_t>() == id, "a call gives its own result");
  });
  std::set<End> allowed{call.is_cancelled ? End::Cancelled : End::Value};
  if (call.is_timed) {
    allowed.insert({End::Timeout, End::Overloaded});
  }
  run.check_end(outcome, allowed, run.is_cut(call.from, call.to));
  run.check(outcome.end != End::Overloaded || !call.has_run, "a call that had no room never runs");
}

Promise<void>* release = nullptr;

Future<void> hold(const at::Tensor& /*load*/) {
  return release->get_future();
}

/// A window that has leaked has no room for these. Some finished calls may still be counted.
void check_has_room(Agent& agent, int to) {
  Promise<void> promise;
  release = &promise;
  std::vector<Future<void>> held{
      agent.rpc_async<&hold>({to, 1s}, at::zeros({kLargeSize}, at::kLong))};
  for (int i = 0; i < kCallsInWindow * 3 / 4; ++i) {
    held.push_back(agent.rpc_async<&hold>({to, 1s}, at::Tensor()));
  }
  promise.set_value();
  for (const Future<void>& call : held) {
    const Outcome outcome = attempt([&] { call.get(); });
    schedule().check(outcome.end == End::Value, "a window empties again, yet " + outcome.text);
  }
}

}  // namespace flow_control

void flow_control_scenario(Schedule& run) {
  using namespace flow_control;
  run.start([](Setup& worker) {
    worker.registry.add<&serve, &hold>();
    worker.options.limits.max_queued_bytes = kWindowBytes;
  });
  run.start_faults();
  const int caller = run.any_rank();
  const int callee = run.any_rank();
  run.run_clients(1, [&](Agent& agent, int rank) {
    for (int left = rank == caller ? kCallsInWindow + 6 : 1; left > 0; --left) {
      make_call(agent, rank, callee);
    }
  });
  run.settle();
  for (int64_t id = 0; id < std::ssize(all); ++id) {
    if (all[id].future.valid()) {
      check_result(id);
    }
  }
  run.check_nothing_is_left();
  if (!run.is_cut(caller, callee)) {
    check_has_room(run[caller], callee);
  }
  run.stop();
  all.clear();
}

}  // namespace tensorcall::test
