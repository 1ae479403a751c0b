#include <future>

#include "support/probes.h"

using namespace tensorcall::test;

namespace objects {
namespace {

/// Has no codec, and no lock: only its turns keep it right.
class Journal {
 public:
  int64_t append(int64_t entry) {
    if (++inside_ != 1) {
      throw std::logic_error("two methods are running at once");
    }
    std::this_thread::yield();
    entries_.push_back(entry);
    --inside_;
    return std::ssize(entries_);
  }
  int64_t append_with(int64_t entry, const at::Tensor& /*load*/, rpc::RRef<int64_t> /*passenger*/) {
    return append(entry);
  }
  std::vector<int64_t> entries() const { return entries_; }
  int64_t fail() const { return fail_with("torn page " + std::to_string(entries_.size())); }

  rpc::Future<int64_t> next_entry() const { return next_.get_future(); }
  void announce(int64_t entry) { std::exchange(next_, {}).set_value(entry); }

  void append_after(Gate gate, int64_t entry) {
    wait_at(gate);
    append(entry);
  }

  /// Calls the other, which calls this one, and so on. Each appends on the way in and out.
  void rally(rpc::RRef<Journal> self, rpc::RRef<Journal> other, int64_t strokes) {
    append(strokes);
    if (strokes > 1) {
      other.rpc_sync<&Journal::rally>(other, self, strokes - 1);
    }
    append(-strokes);
  }

  size_t size_through(rpc::RRef<Journal> self) const {
    return self.with_local(
        [&](const Journal& journal) { return journal.entries_.size() + entries_.size(); });
  }

  /// Opens the gate once its call is queued at the other, and returns that call's result.
  int64_t append_to(rpc::RRef<Journal> other, Gate gate) const {
    const auto call = other.rpc_async<&Journal::append>(std::ssize(entries_));
    open_gate(gate);
    return call.get();
  }

  /// Calls itself again and again, without waiting, until there is an entry.
  void keep_busy(rpc::RRef<Journal> self) const {
    if (entries_.empty()) {
      self.rpc_async<&Journal::keep_busy>(self);
    }
  }

  /// Registered as concurrent.
  void meet(Gate gate) const { occupy(gate); }

 private:
  std::atomic<int> inside_ = 0;
  std::vector<int64_t> entries_;
  rpc::Promise<int64_t> next_;
};

using JournalRef = rpc::RRef<Journal>;

/// Appends `first`, `first + 1`... without waiting. Some calls are large, and some carry a
/// reference that the journal's owner must have confirmed first.
void append_many(JournalRef journal, int64_t first, int64_t count) {
  const at::Tensor large = torch::zeros({1'000'000});
  std::vector<rpc::Future<int64_t>> calls;
  calls.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    calls.push_back(journal.rpc_async<&Journal::append_with>(
        first + i, i % 5 == 0 ? large : at::Tensor(),
        i % 7 == 0 ? rpc::remote<&sum>(2, i, i) : rpc::RRef<int64_t>()));
  }
  rpc::wait_all(calls);
}

class SlowToBuild : public Journal {
 public:
  explicit SlowToBuild(Gate gate) { wait_at(gate); }
};

struct Shape {
  virtual ~Shape() = default;
  virtual int64_t corners() const { return 0; }
  int64_t padding = 0;
};
struct Labelled {
  std::string label() const { return text; }
  std::string text = "square";
};
struct Square : Shape, Labelled {
  int64_t corners() const override { return 4; }
};

class Built {
 public:
  Built(int8_t small, uint32_t positive)
      : how_("integers " + std::to_string(small) + " " + std::to_string(positive)) {}
  explicit Built(float real) : how_("float " + std::to_string(real)) {}
  explicit Built(const std::string& text) : how_("text " + text) {}
  explicit Built(const at::Tensor& tensor) : how_("tensor " + std::to_string(tensor.numel())) {}
  std::string how() const { return how_; }

 private:
  std::string how_;
};

/// Makes a call when it is destroyed.
class Farewell {
 public:
  explicit Farewell(Gate gate) : gate_(gate) {}
  ~Farewell() { rpc::rpc_sync<&open_gate>(0, gate_); }

 private:
  Gate gate_;
};

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add_constructor<Journal>()
      .add<&Journal::append, &Journal::append_with, &Journal::entries, &Journal::fail,
           &Journal::next_entry>()
      .add<&Journal::announce, &Journal::append_after, &Journal::rally, &Journal::size_through,
           &Journal::append_to, &Journal::keep_busy, &append_many>()
      .add_concurrent_methods<Journal, &Journal::meet>()
      .add_constructor<SlowToBuild, Gate>()
      .add_methods<SlowToBuild, &SlowToBuild::append>()
      .add_constructor<Square>()
      .add_methods<Square, &Shape::corners, &Square::label>()
      .add_constructor<Built, int8_t, uint32_t>()
      .add_constructor<Built, float>()
      .add_constructor<Built, std::string>()
      .add_constructor<Built, at::Tensor>()
      .add<&Built::how>()
      .add_constructor<Farewell, Gate>();
}

void group() {
  shared_cluster(3, serve);
}

using Entries = std::vector<int64_t>;

TEST_CASE("A method in any form runs on the owner's object, which needs no codec",
          "[objects][self_calls]") {
  STATIC_REQUIRE_FALSE(rpc::Sendable<Journal>);
  group();
  const auto journal = rpc::remote<Journal>(SELF_OR_PEER);
  CHECK(call_method<&Journal::append>(Form::Sync, journal, 10) == 1);
  CHECK(call_method<&Journal::append>(Form::Async, journal, 20) == 2);
  CHECK(call_method<&Journal::append>(Form::Remote, journal, 30) == 3);
  CHECK(journal.remote<&Journal::entries>().owner() == journal.owner());
  for (const Form form : kForms) {
    CHECK_FAILS(call_method<&Journal::fail>(form, journal), rpc::RemoteError, "torn page 3",
                journal.owner().name);
    CHECK(call_method<&Journal::entries>(form, journal) == Entries{10, 20, 30});
  }
}

TEST_CASE("A deferred method gives the object up when it returns its future",
          "[objects][self_calls]") {
  group();
  const auto journal = rpc::remote<Journal>(SELF_OR_PEER);
  const auto by_async = journal.rpc_async<&Journal::next_entry>();
  const auto by_remote = journal.remote<&Journal::next_entry>();
  CHECK(journal.rpc_sync<&Journal::append>(1) == 1);
  CHECK_FALSE(by_async.done());
  journal.rpc_sync<&Journal::announce>(5);
  CHECK(by_async.get() == 5);
  CHECK(by_remote.to_here() == 5);

  auto by_sync =
      std::async(std::launch::async, [&] { return journal.rpc_sync<&Journal::next_entry>(); });
  CHECK(eventually([&] {
    journal.rpc_sync<&Journal::announce>(6);
    return by_sync.wait_for(0s) == std::future_status::ready;
  }));
  CHECK(by_sync.get() == 6);
}

TEST_CASE("Calls on an object that is being built wait on its owner, in order",
          "[references][turns]") {
  group();
  const Gate gate = Gate::make();
  const auto journal = rpc::remote<SlowToBuild>(1, gate);
  const std::vector calls{journal.rpc_async<&SlowToBuild::append>(0),
                          journal.rpc_async<&SlowToBuild::append>(0),
                          journal.rpc_async<&SlowToBuild::append>(0)};
  REQUIRE(reached(1, gate));
  CHECK_FALSE(calls[0].done());
  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(rpc::wait_all(calls) == Entries{1, 2, 3});
}

TEST_CASE("Methods run one at a time and in each caller's order, whatever their sizes", "[turns]") {
  constexpr int64_t kEach = 100;
  group();
  const auto journal = rpc::remote<Journal>(1);
  rpc::wait_all(std::vector{rpc::rpc_async<&append_many>(0, journal, 0, kEach),
                            rpc::rpc_async<&append_many>(1, journal, kEach, kEach),
                            rpc::rpc_async<&append_many>(2, journal, 2 * kEach, kEach)});
  Entries entries = journal.rpc_sync<&Journal::entries>();
  std::ranges::stable_sort(entries, {}, [](int64_t entry) { return entry / kEach; });
  Entries expected(3 * kEach);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(entries == expected);
}

TEST_CASE("A method that calls out and is called back does not deadlock", "[turns][self_calls]") {
  group();
  const auto first = rpc::remote<Journal>(1);
  const auto second = rpc::remote<Journal>(GENERATE(0, 1, 2));
  first.rpc_sync<&Journal::rally>(first, second, 5);
  CHECK(first.rpc_sync<&Journal::entries>() == Entries{5, 3, 1, -1, -3, -5});
  CHECK(second.rpc_sync<&Journal::entries>() == Entries{4, 2, -2, -4});

  const auto alone = rpc::remote<Journal>(1);
  alone.rpc_sync<&Journal::rally>(alone, alone, 2);
  CHECK(alone.rpc_sync<&Journal::entries>() == Entries{2, 1, -1, -2});
  CHECK(alone.rpc_sync<&Journal::size_through>(alone) == 8);
}

TEST_CASE("While a method waits, calls that it did not cause stay out", "[turns]") {
  group();
  const Gate gate = Gate::make();
  const auto journal = rpc::remote<Journal>(0);
  journal.rpc_async<&Journal::append_after>(gate, 1);
  REQUIRE(reached(0, gate));
  const auto from_peer = rpc::rpc_async<&append_many>(1, journal, 2, 1);
  CHECK_FALSE(from_peer.wait_for(100ms));
  CHECK_FAILS(journal.with_timeout(20ms).with_local([](Journal& inside) { inside.append(3); }),
              rpc::TimeoutError, "worker0");
  open_gate(gate);
  from_peer.get();
  CHECK(journal.with_local(&Journal::entries) == Entries{1, 2});
}

TEST_CASE("A caused call that needs a second object does not deadlock with its causer", "[turns]") {
  group();
  const auto first = rpc::remote<Journal>(0);
  const auto second = rpc::remote<Journal>(0);
  const Gate gate = Gate::make();
  const bool is_busy = GENERATE(true, false);
  CAPTURE(is_busy);
  if (is_busy) {  // The causer is then still queued at it when the call comes.
    second.rpc_async<&Journal::append_after>(gate, -1);
    REQUIRE(reached(0, gate));
  } else {
    second.rpc_sync<&Journal::append>(-1);
  }
  first.with_local([&](Journal& /*inside*/) {
    const auto caused = first.rpc_async<&Journal::append_to>(second, gate);
    second.with_local([&](Journal& inside) {
      wait_at(gate);
      inside.append(1);
    });
    CHECK(caused.get() == 2);
  });
  CHECK(second.with_local(&Journal::entries) == Entries{-1, 0, 1});
}

TEST_CASE("Caused calls that never run out do not keep their causer from a second object",
          "[turns]") {
  group();
  const auto first = rpc::remote<Journal>(0);
  const auto second = rpc::remote<Journal>(0);
  first.with_local([&](Journal& outer) {
    first.rpc_async<&Journal::keep_busy>(first);
    second.rpc_async<&Journal::keep_busy>(second);
    second.with_local([](Journal& inner) { inner.append(2); });
    outer.append(1);
  });
  CHECK(first.rpc_sync<&Journal::entries>() == Entries{1});
  CHECK(second.rpc_sync<&Journal::entries>() == Entries{2});
}

TEST_CASE("A stopped worker's values can be fetched from inside their own turns", "[turns]") {
  LocalCluster workers(1);
  const auto first = workers[0].make_rref(int64_t{1});
  const auto second = workers[0].make_rref(int64_t{2});
  workers.finish();
  const rpc::Promise<void> unkept;
  const auto after_a_wait = [&](const rpc::Future<int64_t>& fetched) {
    return unkept.get_future().wait_for(1ms) ? 0 : fetched.get();
  };
  const int64_t total = first.with_local([&](int64_t /*inside*/) {
    return second.with_local(
        [&](int64_t value) { return value + first.to_here_async().then(after_a_wait).get(); });
  });
  CHECK(total == 3);
}

TEST_CASE("with_local takes a turn like a method", "[turns]") {
  group();
  const auto journal = rpc::remote<Journal>(0);
  const auto queued = journal.with_local([&](Journal& inside) {
    auto outsider = std::async(std::launch::async, [&] {
                      return journal.rpc_async<&Journal::append>(3);
                    }).get();
    CHECK_FALSE(outsider.wait_for(50ms));
    inside.append(1);
    rpc::rpc_sync<&append_many>(1, journal, 2, 1);
    return outsider;
  });
  queued.get();
  CHECK(journal.local_value().entries() == Entries{1, 2, 3});
}

TEST_CASE("Concurrent methods run beside each other and beside one that has the turn",
          "[objects]") {
  group();
  const Gate gate = Gate::make();
  const auto journal = rpc::remote<Journal>(1);
  const std::vector calls{journal.rpc_async<&Journal::append_after>(gate, 1),
                          journal.rpc_async<&Journal::meet>(gate),
                          journal.rpc_async<&Journal::meet>(gate)};
  CHECK(reached(1, gate, 3));
  rpc::rpc_sync<&open_gate>(1, gate);
  rpc::wait_all(calls);
}

TEST_CASE("add_methods serves inherited methods, for the type that it names alone", "[objects]") {
  group();
  const auto square = rpc::remote<Square>(1);
  CHECK(square.rpc_sync<&Shape::corners>() == 4);
  CHECK(square.rpc_sync<&Square::corners>() == 4);
  CHECK(square.rpc_sync<&Square::label>() == "square");

  const Gate gate = Gate::make();
  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK_FAILS(call_method<&Journal::entries>(ANY_FORM, rpc::remote<SlowToBuild>(1, gate)),
              rpc::ProtocolError, "SlowToBuild::entries", "not registered");
}

TEST_CASE("A constructor is matched by the kinds of its arguments, which must fit",
          "[objects][errors]") {
  group();
  const auto build = [](const auto&... arguments) {
    return rpc::remote<Built>(1, arguments...).template rpc_sync<&Built::how>();
  };
  CHECK(build(-128, 4'294'967'295) == "integers -128 4294967295");
  CHECK(build(uint64_t{127}, int16_t{0}) == "integers 127 0");
  CHECK(build(0.5) == "float 0.500000");
  CHECK(build("literal") == "text literal");
  CHECK(build(std::string_view("view")) == "text view");
  CHECK(build(torch::ones({3})) == "tensor 3");

  CHECK_FAILS(build(128, 0), rpc::ProtocolError, "128 is out of range", "i8");
  CHECK_FAILS(build(-129, 0), rpc::ProtocolError, "-129 is out of range");
  CHECK_FAILS(build(0, -1), rpc::ProtocolError, "-1 is out of range", "u32");
  CHECK_FAILS(build(UINT64_MAX, 0), rpc::ProtocolError, "18446744073709551615 is out of range");
  CHECK_FAILS(build(1e300), rpc::ProtocolError, "out of range", "f32");
  CHECK_FAILS(build(1), rpc::ProtocolError, "Built(integer)", "Built(float)",
              "Built(integer, integer)");
}

TEST_CASE("A freed object's destructor may make calls", "[reference_counts]") {
  group();
  const Gate gate = Gate::make();
  rpc::remote<Farewell>(1, gate);
  CHECK(pass_later(gate).wait_for(kPatience));
}

}  // namespace
}  // namespace objects
