// Methods, coroutines, continuations, callbacks and local uses that compete for a few objects.

#include <map>

#include <c10/util/ScopeExit.h>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace turns {

int64_t echo(int64_t value) {
  return value;
}

/// Names a call. A caller's ids rise in the order of its calls.
struct CallId {
  int caller;
  int64_t id;
};

class Shared {
 public:
  int64_t work(CallId call, const at::Tensor& /*load*/) {
    start(call);
    stretch(call.id);
    return call.id;
  }

  Future<int64_t> work_across_await(CallId call) {
    start(call);
    stretch(call.id);
    co_await rpc_async<&echo>(schedule().any_rank(), 0);
    stretch(call.id);
    co_return call.id;
  }

  Future<int64_t> work_in_continuation(CallId call) {
    start(call);
    stretch(call.id);
    return rpc_async<&echo>(schedule().any_rank(), call.id)
        .then([this, call](Future<int64_t> done) {
          stretch(call.id);
          return done.get();
        });
  }

  /// Keeps its turn while it waits for a call that enters `other`, which may be this very object.
  int64_t visit(CallId call, RRef<Shared> other);

  void be_visited(int64_t cause) {
    if (!inside_.empty()) {
      schedule().reach("a callback");
    }
    stretch(cause);
  }

  void stretch(int64_t cause) {
    enter(cause);
    schedule().sleep(1);
    leave(cause);
  }

 private:
  void start(CallId call) {
    schedule().check(std::exchange(last_started_[call.caller], call.id) < call.id,
                     "an object starts a caller's methods once each, and in order");
  }
  void enter(int64_t cause) {
    schedule().check(!std::exchange(is_running_, true), "methods never overlap");
    schedule().check(inside_.empty() || inside_.back() == cause,
                     "while a method waits, only calls that it caused enter");
    inside_.push_back(cause);
  }
  void leave(int64_t cause) {
    schedule().check(inside_.back() == cause,
                     "a method goes on only after its callbacks have left");
    inside_.pop_back();
    is_running_ = false;
  }

  std::map<int, int64_t> last_started_;
  /// The calls that have the turn, or that gave rise to a callback that has it.
  std::vector<int64_t> inside_;
  bool is_running_ = false;
};

void pass_visit_on(RRef<Shared> object, int64_t cause) {
  object.rpc_sync<&Shared::be_visited>(cause);
}

int64_t Shared::visit(CallId call, RRef<Shared> other) {
  start(call);
  enter(call.id);
  schedule().sleep(2);
  is_running_ = false;
  const auto go_on = c10::make_scope_exit([&] {
    schedule().check(!std::exchange(is_running_, true), "methods never overlap");
    leave(call.id);
  });
  if (schedule().one_in(2)) {
    pass_visit_on(other, call.id);
  } else {
    rpc_sync<&pass_visit_on>(schedule().any_rank(), other, call.id);
  }
  return call.id;
}

using Objects = std::vector<RRef<Shared>>;

/// Each worker's own references to the objects.
std::map<int, Objects> objects_of;
int64_t last_id = 0;
/// Otherwise a visit never goes to an earlier object, so no deadlock may be reported.
bool allows_cycles = false;

void keep(Objects objects) {
  const int rank = get_worker_info().rank;
  objects_of[rank] = std::move(objects);
}

Future<int64_t> call_any_method(const Objects& objects, CallId call, Duration timeout) {
  Schedule& run = schedule();
  const int index = run.below(std::ssize(objects));
  const RRef<Shared> object = objects[index].with_timeout(timeout);
  trace("call " + std::to_string(call.id) + " goes from worker" + std::to_string(call.caller) +
        " to object " + std::to_string(index));
  switch (run.below(6)) {
    case 0:
      return object.rpc_async<&Shared::work_across_await>(call);
    case 1:
      return object.rpc_async<&Shared::work_in_continuation>(call);
    case 2:
    case 3: {
      const int first = allows_cycles ? 0 : index;
      const int other = first + run.below(std::ssize(objects) - first);
      return object.rpc_async<&Shared::visit>(call, objects[other]);
    }
    default:
      return object.rpc_async<&Shared::work>(
          call, run.one_in(3) ? at::zeros({8200}, at::kLong) : at::Tensor());
  }
}

void use_objects(Agent& /*agent*/, int rank) {
  Schedule& run = schedule();
  const Objects& objects = objects_of[rank];
  std::vector<std::tuple<int64_t, Future<int64_t>, std::set<End>>> calls;
  const Outcome calling = attempt([&] {
    for (int left = 3; left > 0; --left) {
      const CallId call{rank, ++last_id};
      const bool is_timed = run.one_in(6);
      const auto future = call_any_method(objects, call, is_timed ? 1us + run.delays(6) : 0us);
      run.sleep(run.below(2));
      std::set<End> allowed{run.one_in(8) && future.cancel() ? End::Cancelled : End::Value};
      if (is_timed) {
        allowed.insert(End::Timeout);
      }
      calls.emplace_back(call.id, future, allowed);
    }
    if (const auto& object = objects[run.below(std::ssize(objects))]; object.is_owner()) {
      object.with_local([](Shared& shared) { shared.stretch(++last_id); });
    }
  });
  run.check_end(calling, {End::Value});

  for (const auto& [id, future, allowed] : calls) {
    const Outcome outcome = attempt([id = id, future = future] {
      schedule().check(future.get() == id, "a call gives its own result");
    });
    if (allows_cycles && outcome.root == End::Misuse && outcome.mentions("deadlock")) {
      run.reach("a deadlock");
    } else {
      run.check_end(outcome, allowed);
    }
  }
}

}  // namespace turns

void turns_scenario(Schedule& run) {
  using namespace turns;
  run.start([](Setup& worker) {
    worker.registry.add_constructor<Shared>()
        .add<&Shared::work, &Shared::work_across_await, &Shared::work_in_continuation>()
        .add<&Shared::visit, &Shared::be_visited, &echo, &pass_visit_on, &keep>();
  });
  last_id = 0;
  allows_cycles = run.one_in(2);
  objects_of[0] = {run[0].remote<Shared>(run.any_rank()), run[0].remote<Shared>(run.any_rank())};
  for (int rank = 1; rank < run.size(); ++rank) {
    run[0].rpc_sync<&keep>(rank, objects_of[0]);
  }
  run.start_faults();
  run.run_clients(1, &use_objects);
  objects_of.clear();
  run.settle();
  run.check_nothing_is_left();
  run.stop();
}

}  // namespace tensorcall::test
