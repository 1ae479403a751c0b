// References that are made, passed on, returned and dropped, also by calls that end early.

#include <map>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace references {

class Object;

/// A reference, with the id of the object that it must lead to.
struct Held {
  int64_t id = 0;
  RRef<Object> ref;
};

/// The references that each worker's program holds.
std::map<int, std::vector<Held>> held_by;
std::set<int64_t> alive;
int64_t last_id = 0;

std::set<int64_t> ids_held() {
  std::set<int64_t> ids;
  for (const auto& [rank, list] : held_by) {
    for (const Held& held : list) {
      ids.insert(held.id);
    }
  }
  return ids;
}

class Object {
 public:
  explicit Object(int64_t id) : id_(id) {
    schedule().check(alive.insert(id).second, "an object is made once");
  }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  ~Object() {
    trace("object " + std::to_string(id_) + " is freed");
    schedule().check(schedule().has_losses() || !ids_held().contains(id_),
                     "an object lives while a worker holds a reference to it");
    alive.erase(id_);
  }

  int64_t id() const { return id_; }

 private:
  int64_t id_;
};

void keep_on(int rank, Held held) {
  if (held.ref.valid()) {
    trace("worker" + std::to_string(rank) + " holds object " + std::to_string(held.id));
    held_by[rank].push_back(std::move(held));
  }
}

/// Removes one of a worker's references from its list, if it has any.
Held take_from(int rank) {
  std::vector<Held>& list = held_by[rank];
  if (list.empty()) {
    return {};
  }
  const auto chosen = list.begin() + schedule().below(std::ssize(list));
  Held held = std::move(*chosen);
  list.erase(chosen);
  trace("worker" + std::to_string(rank) + " lets go of object " + std::to_string(held.id));
  return held;
}

void use(const Held& held) {
  Schedule& run = schedule();
  const Outcome outcome = attempt([&] {
    run.check(held.ref.rpc_sync<&Object::id>() == held.id, "a reference leads to its own object");
  });
  run.check_end(outcome, {End::Value});
}

/// Nobody waits for these calls, so on the way the reference exists only in a message.
void pass_on(Held held, int hops) {
  if (hops > 0) {
    rpc_async<&pass_on>(schedule().any_rank(), held, hops - 1);
  } else {
    keep_on(get_worker_info().rank, std::move(held));
  }
}

Held give_one() {
  return take_from(get_worker_info().rank);
}

Held make_one(Agent& agent) {
  const int64_t id = ++last_id;
  return {id, schedule().one_in(3) ? agent.make_rref(std::make_shared<Object>(id))
                                   : agent.remote<Object>(schedule().any_rank(), id)};
}

void take_step(Agent& agent, int rank) {
  Schedule& run = schedule();
  Held held = take_from(rank);
  if (!held.ref.valid()) {
    held = make_one(agent);
  }
  switch (run.below(7)) {
    case 0:
      use(held);
      break;
    case 1:
      keep_on(rank, agent.rpc_sync<&give_one>(run.any_rank()));
      break;
    case 2:
      agent.rpc_async<&give_one>({run.any_rank(), 1us + run.delays(2)});
      break;
    case 3:
      agent.rpc_async<&pass_on>(run.any_rank(), held, 0).cancel();
      break;
    case 4:
      // The reference is for a while only inside another value.
      keep_on(rank, agent.remote<&give_one>(run.any_rank()).to_here());
      break;
    default:
      agent.rpc_async<&pass_on>(run.any_rank(), held, run.below(3));
  }
  if (run.one_in(2)) {
    keep_on(rank, std::move(held));
  }
}

}  // namespace references

void references_scenario(Schedule& run) {
  using namespace references;
  run.start([](Setup& worker) {
    worker.registry.add_constructor<Object, int64_t>().add<&Object::id, &pass_on, &give_one>();
  });
  last_id = 0;
  run.start_faults();
  run.run_clients(1, [&](Agent& agent, int rank) {
    for (int left = 4; left > 0; --left) {
      run.check_end(attempt([&] { take_step(agent, rank); }), {End::Value});
      run.sleep(run.below(3));
    }
  });
  run.settle();

  // A dead worker's references keep nothing alive, though this process still has them.
  std::set<int64_t> needed;
  for (const auto& [rank, list] : held_by) {
    for (const Held& held : list) {
      if (const int owner = held.ref.owner().rank; owner == rank || !run.is_cut(rank, owner)) {
        needed.insert(held.id);
      }
    }
  }
  run.check(std::ranges::includes(needed, alive),
            "an object is freed when its last reference goes");
  run.check(run.has_losses() || alive == needed, "every object that is held exists");
  if (const Held held = take_from(run.any_rank()); held.ref.valid()) {
    use(held);
  }

  std::exchange(held_by, {});
  run.settle();
  run.check(alive.empty(), "no object outlives its references");
  run.check_nothing_is_left();
  run.stop();
  alive.clear();
}

}  // namespace tensorcall::test
