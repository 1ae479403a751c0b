// One of two workers, of which GCC built one and Clang the other. Each calls the other, through
// every kind of name and type that the two compilers might spell differently.
#include <iostream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include <ATen/ops/arange.h>

#include <tensorcall/rpc/rpc.h>

namespace rpc = tensorcall;

namespace mixed {

enum class Kind : uint8_t { Plain, Marked };

template <class T>
struct Labelled {
  std::string label;
  T value;
};

struct Batch {
  Kind kind;
  at::Tensor rows;
  std::vector<Labelled<unsigned long>> counts;
  std::map<std::string, std::variant<int64_t, std::string>> notes;
  std::optional<double> weight;
};

Batch echo(Batch batch) {
  return batch;
}

std::string compiler() {
#ifdef __clang__
  return "Clang";
#else
  return "GCC";
#endif
}

namespace {
int hidden() {
  return 1;
}
}  // namespace

inline namespace v2 {
int versioned() {
  return 2;
}
}  // namespace v2

template <class T, int N>
T times(T x) {
  return x * N;
}

inline constexpr rpc::Function<"mixed.length", size_t(std::string)> length;

struct Visited {
  int visit() { return ++visits; }
  int visits = 0;
};

template <class T>
class Stack : public Visited {
 public:
  explicit Stack(T first) : items_{std::move(first)} {}
  static size_t item_size() { return sizeof(T); }
  void push(T item) { items_.push_back(std::move(item)); }
  std::vector<T> items() const { return items_; }
  template <size_t I>
  T at() const {
    return items_.at(I);
  }

 private:
  std::vector<T> items_;
};

using Words = Stack<std::string>;
using Numbers = Stack<long>;

void push_back_home(const rpc::RRef<Words>& words) {
  words.rpc_sync<&Words::push>(compiler());
}

rpc::Registry registry() {
  rpc::Registry all;
  all.add<&echo, &compiler, &hidden, &versioned, &times<long, 2>, &times<long, 3>>();
  all.add<length>([](const std::string& text) { return text.size(); });
  all.add<&Numbers::item_size, &push_back_home>();
  all.add_constructor<Words, std::string>().add<&Words::push, &Words::items>();
  all.add_constructor<Numbers, long>().add<&Numbers::push, &Numbers::at<0>, &Numbers::at<1>>();
  all.add_methods<Numbers, &Numbers::visit>();
  return all;
}

void check(bool holds, const std::string& what) {
  if (!holds) {
    throw std::runtime_error("wrong result from " + what);
  }
}

void call_functions(int peer) {
  check(rpc::rpc_sync<&hidden>(peer) == 1, "an unnamed namespace");
  check(rpc::rpc_sync<&versioned>(peer) == 2, "an inline namespace");
  check(rpc::rpc_sync<&times<long, 2>>(peer, 7) == 14, "a template");
  check(rpc::rpc_sync<&times<long, 3>>(peer, 7) == 21, "its other instance");
  check(rpc::rpc_sync<&Numbers::item_size>(peer) == sizeof(long), "a static member");
  check(rpc::rpc_sync<length>(peer, "four") == 4, "a Function");

  // The tensor is too large for the control link.
  const Batch sent{Kind::Marked, at::arange(1 << 20), {{"a", 5}}, {{"b", "c"}}, 0.5};
  const Batch back = rpc::rpc_sync<&echo>(peer, sent);
  check(back.kind == sent.kind && back.rows.equal(sent.rows) && back.counts.at(0).label == "a" &&
            back.counts.at(0).value == 5 && back.notes == sent.notes && back.weight == sent.weight,
        "an aggregate");
}

void call_methods(int peer, const std::string& peers_compiler) {
  const auto numbers = rpc::remote<Numbers>(peer, 10);
  numbers.rpc_sync<&Numbers::push>(11);
  check(numbers.rpc_sync<&Numbers::at<0>>() == 10, "a method template");
  check(numbers.rpc_sync<&Numbers::at<1>>() == 11, "its other instance");
  check(numbers.rpc_sync<&Numbers::visit>() == 1, "an inherited method");

  const auto words = rpc::remote<Words>(1 - peer, "own");
  rpc::rpc_sync<&push_back_home>(peer, words);
  check(words.rpc_sync<&Words::items>() == std::vector<std::string>{"own", peers_compiler},
        "a reference as an argument");
  check(rpc::remote<Words>(peer, "far").remote<&Words::items>().to_here().at(0) == "far",
        "a result left on its owner");
}

}  // namespace mixed

int main() try {
  const int rank = rpc::rank_from_environment().value();
  const rpc::Agent agent = rpc::init_rpc("worker" + std::to_string(rank), mixed::registry());
  const int peer = 1 - rank;
  const std::string peers_compiler = rpc::rpc_sync<&mixed::compiler>(peer);
  mixed::check(peers_compiler != mixed::compiler(), "the peer, which has the same compiler");
  mixed::call_functions(peer);
  mixed::call_methods(peer, peers_compiler);
  std::cout << mixed::compiler() + " called " + peers_compiler + "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
