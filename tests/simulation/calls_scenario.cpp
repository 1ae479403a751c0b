// Calls in every form, with nested calls, errors, timeouts and cancellation.

#include <deque>

#include <c10/util/ScopeExit.h>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace calls {

enum class Work : uint8_t { Return, Throw, Sleep, CallOn, AwaitCancellation };

struct Call {
  int from;
  int to;
  /// Whom the handler calls, if it calls on.
  int next;
  Work work;
  /// Zero is unlimited.
  Duration timeout;
  Clock::time_point made = Clock::now();
  Future<int64_t> future = {};
  bool is_cancelled = false;
  int runs = 0;
  int continuations = 0;
};

std::deque<Call> all;

int64_t result_of(int64_t id) {
  return 7 * id + 1;
}

Call& begin_handler(int64_t id, const at::Tensor& load) {
  Schedule& run = schedule();
  Call& call = all.at(id);
  trace("call " + std::to_string(id) + " starts");
  run.check(++call.runs == 1, "a handler runs at most once");
  run.check(get_worker_info().rank == call.to, "a handler runs on the worker that was called");
  run.check(!load.defined() || load.const_data_ptr<int64_t>()[load.numel() - 1] == id,
            "a handler gets its arguments as they were at the call");
  return call;
}

int64_t handle(int64_t id, const at::Tensor& load) {
  const Call& call = begin_handler(id, load);
  switch (call.work) {
    case Work::Return:
      break;
    case Work::Throw:
      throw std::out_of_range("call " + std::to_string(id) + " throws");
    case Work::Sleep:
      schedule().sleep(4);
      break;
    case Work::CallOn:
      return rpc_sync<&result_of>(call.next, id);
    case Work::AwaitCancellation:
      for (Duration nap = 100us; !this_call::cancelled() && nap < 5s; nap *= 2) {
        std::this_thread::sleep_for(nap);
      }
      if (this_call::cancelled()) {
        schedule().reach("a handler that saw its cancellation");
        this_call::throw_if_cancelled();
      }
      // A callee ignores a cancellation that has overtaken a small request.
      schedule().check(call.timeout == 0s && !load.defined() && !schedule().keeps_small_in_order(),
                       "a handler learns that nobody waits for it");
  }
  return result_of(id);
}

Future<int64_t> handle_later(int64_t id, at::Tensor load) {
  const int next = begin_handler(id, load).next;
  co_return co_await rpc_async<&result_of>(next, id);
}

void check_result(int64_t id, const std::function<int64_t()>& get) {
  Schedule& run = schedule();
  const Call& call = all[id];
  const Outcome outcome = attempt([&] {
    run.check(get() == result_of(id), "a call gives its own result");
    run.check(call.runs == 1, "a call that gives a result has run");
  });
  trace("call " + std::to_string(id) + " has ended " + outcome.text);

  std::set<End> allowed;
  if (call.is_cancelled) {
    allowed = {End::Cancelled};
  } else if (call.work == Work::Throw) {
    if (outcome.mentions("call " + std::to_string(id) + " throws")) {
      allowed = {End::Thrown};
    }
  } else if (call.work != Work::AwaitCancellation) {
    allowed = {End::Value};
  }
  if (!call.is_cancelled && call.timeout != 0s && Clock::now() >= call.made + call.timeout) {
    allowed.insert(End::Timeout);
  }
  run.check_end(outcome, allowed,
                run.is_cut(call.from, call.to) ||
                    (call.work == Work::CallOn && run.is_cut(call.to, call.next)));
}

/// Makes one call, and returns what waits for it and checks how it has ended.
std::function<void()> make_call(Agent& agent, int rank) {
  Schedule& run = schedule();
  const int64_t id = std::ssize(all);
  const Work work = run.among({Work::Return, Work::Throw, Work::Sleep, Work::CallOn, Work::CallOn,
                               Work::AwaitCancellation});
  const bool is_blocking = run.one_in(3);
  const bool cancels = !is_blocking && run.one_in(work == Work::AwaitCancellation ? 2 : 4);
  const bool is_timed = run.one_in(3) || (work == Work::AwaitCancellation && !cancels);
  Call& call = all.emplace_back(
      Call{rank, run.any_rank(), run.any_rank(), work, is_timed ? 1us + run.delays(5) : 0us});
  trace("call " + std::to_string(id) + " goes from worker" + std::to_string(rank) + " to worker" +
        std::to_string(call.to) + ", timeout " + std::to_string(call.timeout.count()) + " us");

  const Target target(call.to, call.timeout);
  // A tensor of this size is sent from the caller's own memory where that is safe.
  const at::Tensor load = run.one_in(4) ? at::full({8200}, id, at::kLong) : at::Tensor();
  const auto overwrite_load = c10::make_scope_exit([&] {
    if (load.defined()) {
      load.data_ptr<int64_t>()[load.numel() - 1] = -1;
    }
  });
  if (is_blocking) {
    check_result(id, [&] { return agent.rpc_sync<&handle>(target, id, load); });
    return [] {};
  }
  const Outcome sending = attempt([&] {
    call.future = work == Work::CallOn && run.one_in(2)
                      ? agent.rpc_async<&handle_later>(target, id, load)
                      : agent.rpc_async<&handle>(target, id, load);
  });
  run.check_end(sending, {End::Value}, run.is_dead(rank));
  if (!call.future.valid()) {
    return [] {};
  }
  call.future.then([&call](const Future<int64_t>& future) {
    schedule().check(future.done(), "a continuation runs after its future is done");
    ++call.continuations;
  });
  if (cancels) {
    run.sleep(2);
    call.is_cancelled = call.future.cancel();
  }
  return [id] { check_result(id, [id] { return all[id].future.get(); }); };
}

}  // namespace calls

void calls_scenario(Schedule& run) {
  run.start([](Setup& worker) {
    worker.registry.add<&calls::handle, &calls::handle_later, &calls::result_of>();
  });
  run.start_faults();
  run.run_clients(1, [&](Agent& agent, int rank) {
    std::vector<std::function<void()>> waits(4);
    for (auto& wait : waits) {
      wait = calls::make_call(agent, rank);
      run.sleep(run.below(2));
    }
    for (const auto& wait : waits) {
      wait();
    }
  });
  run.settle();
  run.check_nothing_is_left();
  for (const calls::Call& call : calls::all) {
    run.check(call.continuations == (call.future.valid() ? 1 : 0), "a future ends exactly once");
  }
  run.stop();
  calls::all.clear();
}

}  // namespace tensorcall::test
