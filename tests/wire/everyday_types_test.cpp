#include <filesystem>
#include <map>
#include <span>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/agent/typed/tensors_within.h>

#include "catch_and_torch.h"
#include "wire/round_trip.h"

namespace tensorcall::test {
namespace {

struct Cell {
  int value;
  std::unique_ptr<Cell> next;
};
using Forest = std::vector<std::unique_ptr<Cell>>;
struct Shape {
  virtual ~Shape() = default;
};
struct Hidden;

c10::IValue mixed_ivalue() {
  c10::Dict<std::string, c10::List<std::optional<at::Tensor>>> layers;
  layers.insert("z", c10::List<std::optional<at::Tensor>>({std::nullopt, at::ones(2)}));
  layers.insert("a", c10::List<std::optional<at::Tensor>>());
  return c10::ivalue::Tuple::create({c10::IValue(), true, 3, 2.5, c10::complex<double>(1, 2),
                                     "text", c10::Device(c10::kCPU), std::vector<int64_t>{1, 2},
                                     layers});
}

TEST_CASE("An IValue keeps its values, its order and its declared types", "[codecs]") {
  const c10::IValue sent = mixed_ivalue();
  const c10::IValue arrived = round_trip(sent);
  CHECK(c10::str(arrived) == c10::str(sent));
  CHECK(*arrived.type() == *sent.type());
  CHECK(round_trip(c10::IValue(at::arange(3))).toTensor().equal(at::arange(3)));
  CHECK_FALSE(round_trip(c10::IValue(at::Tensor())).toTensor().defined());
}

TEST_CASE("An IValue that would not arrive whole is refused with the reason", "[codecs]") {
  using Catch::Matchers::ContainsSubstring;
  const auto named = c10::TupleType::createNamed("Point", std::vector<std::string>{"x"},
                                                 std::vector<c10::TypePtr>{c10::IntType::get()});
  CHECK_THROWS_WITH(encode(c10::IValue(c10::ivalue::Tuple::createNamed({1}, named))),
                    ContainsSubstring("Point"));
  CHECK_THROWS_WITH(encode(c10::IValue(at::ones(1).storage())), ContainsSubstring("Storage"));
  c10::impl::GenericList loop(c10::AnyType::get());
  loop.push_back(loop);
  CHECK_THROWS_WITH(encode(c10::IValue(loop)), ContainsSubstring("max_depth"));
  loop.clear();
}

TEST_CASE("A damaged IValue is a ProtocolError, or a value of its declared types", "[codecs]") {
  c10::impl::GenericList lying(c10::TensorType::get());
  lying.push_back(1);
  CHECK(is_refused<c10::IValue>(encode(c10::IValue(lying))));

  const detail::Message whole = encode(mixed_ivalue());
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    refused += is_refused<c10::IValue>(with_a_byte_changed(whole, random)) ? 1 : 0;
  }
  CHECK(refused > 1000);
}

TEST_CASE("libtorch's dictionaries keep their order, and travel as maps", "[codecs]") {
  c10::Dict<std::string, int64_t> dict;
  dict.insert("z", 1);
  dict.insert("a", 2);
  const auto arrived = round_trip(dict);
  CHECK(arrived.begin()->key() == "z");
  CHECK(arrived.at("a") == 2);

  using Ordered = torch::OrderedDict<std::string, int64_t>;
  CHECK(decode<Ordered>(encode(dict)).keys() == std::vector<std::string>{"z", "a"});
  CHECK(detail::wire_name<Ordered>() == detail::wire_name<std::map<std::string, int64_t>>());
  CHECK(is_refused<Ordered>(encode(std::multimap<std::string, int64_t>{{"a", 1}, {"a", 2}})));
  const torch::nn::Linear layer(2, 3);
  CHECK(round_trip(layer->named_parameters())["bias"].equal(layer->bias));
}

TEST_CASE("Scalars and short floats keep their kind and their bits", "[codecs]") {
  for (const at::Scalar& sent : {at::Scalar(true), at::Scalar(INT64_MIN), at::Scalar(UINT64_MAX),
                                 at::Scalar(0.1), at::Scalar(c10::complex<double>(1, -2))}) {
    const at::Scalar arrived = round_trip(sent);
    CHECK(arrived.type() == sent.type());
    CHECK(arrived.toComplexDouble() == sent.toComplexDouble());
  }
  CHECK(round_trip(at::Scalar(UINT64_MAX - 1)).toUInt64() == UINT64_MAX - 1);
  CHECK(round_trip(c10::Half(0.1F)).x == c10::Half(0.1F).x);
  CHECK(round_trip(c10::BFloat16(-3e30F)).x == c10::BFloat16(-3e30F).x);
  CHECK(detail::wire_name<c10::Half>() != detail::wire_name<c10::BFloat16>());
}

TEST_CASE("An example travels with or without its target, and can be batched", "[codecs]") {
  auto example = round_trip(torch::data::Example<>(at::ones(2), at::zeros(1)));
  CHECK(example.data.equal(at::ones(2)));
  CHECK(example.target.equal(at::zeros(1)));
  CHECK(round_trip(torch::data::TensorExample(at::ones(3))).data.equal(at::ones(3)));
  std::vector<at::Tensor*> found;
  detail::find_tensors(example, found);
  CHECK(found == std::vector{&example.data, &example.target});
}

TEST_CASE("A unique_ptr travels unless its target could be sliced or is unknown", "[codecs]") {
  const Cell chain = round_trip(Cell{1, std::make_unique<Cell>(Cell{2, nullptr})});
  CHECK(chain.next->value == 2);
  CHECK(chain.next->next == nullptr);
  STATIC_CHECK_FALSE(Sendable<std::unique_ptr<Shape>>);
  STATIC_CHECK_FALSE(Sendable<std::unique_ptr<Hidden>>);
  // The standard library claims that a vector of these can be copied.
  CHECK(detail::value_type<Forest>().encode != nullptr);
  CHECK(detail::value_type<Forest>().copy == nullptr);
}

TEST_CASE("Paths and points in time travel, and clocks are told apart", "[codecs]") {
  const std::filesystem::path path("runs/ä b/../\xff.bin");
  CHECK(round_trip(path) == path);
  const auto now = std::chrono::system_clock::now();
  CHECK(round_trip(now) == now);
  CHECK(detail::wire_name<std::chrono::system_clock::time_point>() !=
        detail::wire_name<std::chrono::steady_clock::time_point>());
}

using Views = detail::SignatureOf<void, std::string, at::IntArrayRef, at::TensorList,
                                  std::span<const std::string>>;

template <class... Args>
std::string call_with_views(Args&&... arguments) {
  Writer out;
  Views::write_arguments(out, std::forward<Args>(arguments)...);
  Reader in(std::move(out).take());
  const auto handler = [](at::IntArrayRef sizes, at::TensorList tensors,
                          std::span<const std::string> words) {
    return c10::str(sizes, at::cat(tensors).sum().item<int>(), words.back());
  };
  const detail::Outcome outcome =
      detail::run_handler<std::string>(handler, in, Views::Parameters{});
  return outcome.value.as<std::string>();
}

TEST_CASE("A parameter that is a view gets a copy of what the caller's view showed", "[codecs]") {
  const std::array<std::string, 2> words{"a", "b"};
  const at::Tensor x = at::ones({2, 3});
  CHECK(call_with_views(x.sizes(), x.unbind(), words) == "[2, 3]6b");
  CHECK(call_with_views(7, x, std::span(words).first(1)) == "[7]6a");
  CHECK(Views::describe() == "(list<i64>, list<tensor>, list<string>) -> string");
}

}  // namespace
}  // namespace tensorcall::test
