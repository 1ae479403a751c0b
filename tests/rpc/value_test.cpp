#include "support/angle.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace values {

/// Its codec wraps its memory in a tensor, and its destructor makes a late read show.
struct Image {
  /// Implicit, so that a call can convert its argument.
  Image(std::vector<float> values) : pixels(std::move(values)) {}
  Image(const Image&) = default;
  Image& operator=(const Image&) = default;
  ~Image() { std::ranges::fill(pixels, -1.0F); }

  std::vector<float> pixels;
};

}  // namespace values

template <>
struct tensorcall::Codec<values::Image> {
  static constexpr std::string_view name = "Image";
  static void encode(Writer& out, const values::Image& image) {
    out.write(at::from_blob(const_cast<float*>(image.pixels.data()), {std::ssize(image.pixels)}));
  }
  static values::Image decode(Reader& in) {
    const auto tensor = in.read<at::Tensor>();
    const auto* pixels = tensor.const_data_ptr<float>();
    return std::vector(pixels, pixels + tensor.numel());
  }
};

namespace values {
namespace {

enum class Colour : uint8_t { Red, Green };

struct Scalars {
  bool flag;
  int8_t tiny;
  uint64_t huge;
  float single;
  double precise;
  std::complex<double> complex;
  Colour colour;
  std::string text;
  bool operator==(const Scalars&) const = default;
};

struct Nest {
  std::map<std::string, std::vector<std::optional<Scalars>>> table;
  std::tuple<int, std::variant<int, std::string>, std::array<int16_t, 3>> mixed;
  std::set<int> numbers;
  std::vector<Angle> angles;
  std::vector<Nest> children;
  bool operator==(const Nest&) const = default;
};

struct Batch {
  std::unordered_map<std::string, std::vector<at::Tensor>> tensors;
  double reward;
};

template <class T>
T echo(T value) {
  return value;
}
at::Tensor add_one_in_place(at::Tensor x) {
  return x.add_(1);
}
at::Tensor sparse_product(at::Tensor sparse, at::Tensor dense) {
  return sparse.mm(dense);
}
at::Tensor on_meta_device() {
  return torch::empty({2}, torch::kMeta);
}
size_t storage_bytes(at::Tensor x) {
  return x.storage().nbytes();
}

class Weights {
 public:
  explicit Weights(int64_t size) : values_(torch::zeros({size})) {}
  at::Tensor get() const { return values_; }
  void step() { values_.add_(1); }

 private:
  at::Tensor values_;
};

Image grey_image(int64_t side) {
  return std::vector<float>(side * side, 0.5F);
}
int64_t grey_pixels(const Image& image) {
  return std::ranges::count(image.pixels, 0.5F);
}

at::Tensor count_to(int64_t size) {
  return torch::arange(size);
}

bool counts_to(at::Tensor x, int64_t size) {
  constexpr int64_t kPart = 1 << 22;
  bool intact = x.numel() == size;
  for (int64_t start = 0; intact && start < size; start += kPart) {
    const int64_t end = std::min(size, start + kPart);
    intact = x.slice(0, start, end).equal(torch::arange(start, end));
  }
  return intact;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&echo<Scalars>, &echo<Nest>, &echo<Batch>, &echo<std::string>, &echo<at::Tensor>>()
      .add<&add_one_in_place, &sparse_product, &on_meta_device, &storage_bytes>()
      .add<&count_to, &counts_to, &grey_image, &grey_pixels, &Weights::get, &Weights::step>()
      .add_constructor<Weights, int64_t>();
}

ProcessCluster& group() {
  torch::manual_seed(1);
  return shared_cluster(2, serve);
}

at::Tensor round_trip(Form form, int to, const at::Tensor& x) {
  return call<&echo<at::Tensor>>(form, to, x);
}

bool same(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.layout() == b.layout() && a.to_dense().equal(b.to_dense());
}

// A square of floats with the first side travels inline, and one with the second through a pipe.
#define SMALL_OR_LARGE_SIDE GENERATE(int64_t{6}, int64_t{600})

TEST_CASE("Scalars, text, structs and nested containers arrive equal", "[values][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const Scalars scalars{true,   -128,    UINT64_MAX,    0.1F,
                        -1e300, {1, -2}, Colour::Green, std::string("a\0b", 3)};
  CHECK(call<&echo<Scalars>>(form, to, scalars) == scalars);

  Nest nest{{{"some", {scalars, std::nullopt}}, {"", {}}},
            {1, "two", {3, 4, 5}},
            {6, 7},
            {Angle(90)},
            {}};
  nest.children = {nest, Nest{}};
  CHECK(call<&echo<Nest>>(form, to, nest) == nest);

  const std::string long_text(3'000'000, 'x');
  CHECK((call<&echo<std::string>>(form, to, long_text) == long_text));

  const std::vector<at::Tensor> tensors{torch::rand({3}), torch::rand({100'000}),
                                        torch::rand({2, 2}), torch::rand({200'000})};
  const Batch batch = call<&echo<Batch>>(form, to, Batch{{{"states", tensors}}, 1.5});
  CHECK(std::ranges::equal(batch.tensors.at("states"), tensors, same));
  CHECK(batch.reward == 1.5);
}

TEST_CASE("Tensors of every dtype and of many shapes arrive equal", "[values]") {
  group();
  const auto dtype =
      GENERATE(at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16,
               at::kUInt32, at::kUInt64, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
               at::kComplexFloat, at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2);
  const std::vector<std::vector<int64_t>> shapes{{1},      {7},      {2, 1, 3, 1, 2},
                                                 {65'536}, {65'537}, {300, 301}};
  for (const auto& shape : shapes) {
    CAPTURE(dtype, shape);
    const at::Tensor x = torch::randint(0, 3, shape).to(dtype);
    const at::Tensor y = round_trip(Form::Sync, 1, x);
    CHECK(y.dtype() == x.dtype());
    CHECK(y.view(at::kByte).equal(x.view(at::kByte)));
  }
}

TEST_CASE("A view arrives with its values, and with no more than its visible elements",
          "[values][self_calls]") {
  group();
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  const at::Tensor base = torch::rand({side, side});
  const at::Tensor complex = torch::rand({side, side}, at::kComplexFloat);
  const std::map<std::string, at::Tensor> views{
      {"rows", base.slice(0, 2, side / 2)},
      {"column", base.select(1, 3)},
      {"every other", base.slice(1, 1, side, 2)},
      {"diagonal", base.diagonal()},
      {"expanded", base[0].expand({side, side})},
      {"overlapping", base.unfold(1, 3, 1)},
      {"conjugate", complex.conj()},
      {"negative", at::_neg_view(base)},
      {"imaginary part of a conjugate", at::imag(complex.conj())},
      {"lazy zeros", at::_efficientzerotensor({side, side})}};
  for (const auto& [name, view] : views) {
    CAPTURE(name, to, side);
    CHECK(same(round_trip(Form::Sync, to, view), view.clone()));
    CHECK(rpc::rpc_sync<&storage_bytes>(to, view) == view.nbytes());
  }
}

TEST_CASE("Only a view's visible elements are sent", "[values]") {
  needs_tensorpipe_backend();
  const rpc::Agent& agent = group().agent();
  const at::Tensor rows = torch::rand({1000, 1000}).slice(0, 500, 600);
  const uint64_t before = bulk_bytes(agent.stats());
  rpc::rpc_sync<&storage_bytes>(1, rows);
  const uint64_t sent = bulk_bytes(agent.stats()) - before;
  CHECK(sent >= rows.nbytes());
  CHECK(sent < rows.nbytes() + 1000);
}

TEST_CASE("Transposed and channels-last tensors keep their strides", "[values][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  for (const at::Tensor& x :
       {torch::rand({side, side + 1}).t(), torch::rand({2, 3, side}).permute({2, 0, 1}),
        torch::rand({2, 3, side, 50}).contiguous(at::MemoryFormat::ChannelsLast)}) {
    const at::Tensor y = round_trip(form, to, x);
    CHECK(same(y, x));
    CHECK(y.strides().vec() == x.strides().vec());
  }
}

TEST_CASE("Sparse tensors go wherever dense ones do, and stay sparse", "[sparse][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  const at::Tensor dense = torch::randint(0, 2, {side, side}).to(at::kFloat);
  const at::Tensor repeated = torch::sparse_coo_tensor(
      torch::tensor({{1, 0, 1}, {2, 0, 2}}), torch::tensor({1.0F, 2.0F, 3.0F}), {side, side});
  REQUIRE_FALSE(repeated.is_coalesced());

  for (const at::Tensor& x : {dense.to_sparse(), repeated, dense.to_sparse_csr()}) {
    const at::Tensor y = round_trip(form, to, x);
    CHECK(same(y, x));
    CHECK(y._nnz() == x._nnz());
    CHECK((!x.is_sparse() || y.is_coalesced() == x.is_coalesced()));
    CHECK(same(call<&echo<Batch>>(form, to, Batch{{{"x", {x}}}, 0}).tensors.at("x").at(0), x));
    const at::Tensor ones = torch::ones({side, 1});
    CHECK(same(call<&sparse_product>(form, to, x, ones), x.to_dense().mm(ones)));
  }
}

TEST_CASE("A kind of tensor that cannot travel is an error at the call", "[sparse]") {
  group();
  const at::Tensor quantized = at::quantize_per_tensor(torch::ones({2}), 0.1, 0, at::kQInt8);
  const at::Tensor nested = torch::nested::nested_tensor({torch::ones({1}), torch::ones({2})});
  CHECK_FAILS(rpc::rpc_async<&storage_bytes>(1, quantized), rpc::UsageError, "quantized");
  CHECK_FAILS(rpc::rpc_async<&storage_bytes>(1, nested), rpc::UsageError, "nested");
  CHECK_FAILS(rpc::remote<&storage_bytes>(1, on_meta_device()), rpc::UsageError, "meta");
  CHECK_FAILS(call<&on_meta_device>(ANY_FORM, 1), rpc::UsageError, "worker1", "result", "meta");
}

TEST_CASE("Undefined, empty and zero-dimensional tensors arrive intact", "[values][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  CHECK_FALSE(round_trip(form, to, {}).defined());
  for (const at::Tensor& x :
       {torch::empty({0}), torch::empty({3, 0, 2}, at::kLong), torch::tensor(2.5)}) {
    CHECK(same(round_trip(form, to, x), x));
  }
}

TEST_CASE("The receiver gets a tensor of its own", "[self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  const at::Tensor x = torch::zeros({side, side});
  CHECK(call<&add_one_in_place>(form, to, x).eq(1).all().item<bool>());
  CHECK_FALSE(x.any().item<bool>());
}

TEST_CASE("A reply is the value at the time of the return", "[snapshots][self_calls]") {
  group();
  const auto weights = rpc::remote<Weights>(SELF_OR_PEER, 2'000'000);
  std::vector<rpc::Future<at::Tensor>> replies;
  for (int step = 0; step < 8; ++step) {
    replies.push_back(weights.rpc_async<&Weights::get>());
    weights.rpc_async<&Weights::step>();
  }
  weights.rpc_sync<&Weights::step>();
  for (int step = 0; step < 8; ++step) {
    CHECK(replies[step].get().eq(step).all().item<bool>());
  }
}

TEST_CASE("A result lives until the tensors that view its memory are copied",
          "[snapshots][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  CHECK(grey_pixels(call<&grey_image>(form, to, side)) == side * side);
}

TEST_CASE("Tensors that view a converted argument are copied while it lives", "[self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const int64_t side = SMALL_OR_LARGE_SIDE;
  CHECK(call<&grey_pixels>(form, to, grey_image(side).pixels) == side * side);
}

TEST_CASE("Messages large enough to go in halves arrive whole, many at a time", "[values]") {
  group();
  std::vector<at::Tensor> sent;
  std::vector<rpc::Future<at::Tensor>> echoes;
  for (int i = 0; i < 6; ++i) {
    sent.push_back(torch::randint(255, {(5 << 20) + i}, at::kByte));
    echoes.push_back(rpc::rpc_async<&echo<at::Tensor>>(1, sent.back()));
    if (i == 0) {
      echoes.back().get();  // The first shows whether the two can read each other's memory.
    }
  }
  CHECK(torch::cat(rpc::wait_all(echoes)).equal(torch::cat(sent)));
}

TEST_CASE("A tensor of over 4 GiB arrives intact, as argument and as result", "[values][slow]") {
  constexpr int64_t kSize = (int64_t{1} << 29) + 1001;
  const ProcessCluster cluster(2, serve);
  CHECK(rpc::rpc_sync<&counts_to>({1, 0s}, count_to(kSize), kSize));
  CHECK(counts_to(rpc::rpc_sync<&count_to>({1, 0s}, kSize), kSize));
}

}  // namespace
}  // namespace values
