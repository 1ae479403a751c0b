#include <numeric>

#include "catch_and_torch.h"
#include "wire/round_trip.h"

namespace tensorcall::test {
namespace {

/// A tensor of a random dtype and shape, seen through a few random views.
at::Tensor random_view(std::mt19937_64& random) {
  constexpr std::array kTypes{at::kBool,  at::kByte,   at::kChar,         at::kShort,
                              at::kInt,   at::kLong,   at::kHalf,         at::kBFloat16,
                              at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};
  std::vector<int64_t> sizes(below(random, 5));
  for (int64_t& size : sizes) {
    size = below(random, 6);
  }
  if (below(random, 4) == 0) {
    sizes.push_back(3000);  // Often large enough to travel as a blob.
  }
  at::Tensor tensor = (at::randn(sizes, at::kComplexDouble) * 20);
  const at::ScalarType type = kTypes.at(below(random, kTypes.size()));
  tensor =
      (at::isComplexType(type) ? tensor : at::real(tensor).abs().floor().contiguous()).to(type);

  for (int64_t steps = below(random, 4); steps > 0 && tensor.dim() > 0; --steps) {
    const int64_t dimension = below(random, tensor.dim());
    switch (below(random, 5)) {
      case 0:
        tensor = tensor.transpose(dimension, below(random, tensor.dim()));
        break;
      case 1:
        tensor = tensor.slice(dimension, below(random, 3), {}, 1 + below(random, 2));
        break;
      case 2:
        tensor = tensor.unsqueeze(0).expand_as(at::stack({tensor, tensor}));
        break;
      case 3:
        tensor = tensor.conj();
        break;
      default:
        tensor = tensor.is_complex() ? at::imag(tensor.conj()) : tensor.unsqueeze(dimension);
    }
  }
  return tensor;
}

/// A dense float tensor's encoding with the given geometry, followed by `data_bytes` of data.
detail::Message dense_message(const std::vector<uint64_t>& sizes,
                              const std::vector<uint64_t>& strides, size_t data_bytes,
                              at::ScalarType type = at::kFloat) {
  Writer out;
  out.write(std::tuple(uint8_t{1}, false, type));
  for (const auto& extents : {sizes, strides}) {
    out.write_size(extents.size());
    for (const uint64_t extent : extents) {
      out.write_size(extent);
    }
  }
  out.message().body.append(data_bytes, '\0');
  return std::move(out).take();
}

}  // namespace

TEST_CASE("random views arrive equal, and only their elements travel", "[values]") {
  int blobs = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    at::manual_seed(seed);
    const at::Tensor sent = random_view(random);
    const detail::Message message = encode(sent);
    const auto received = decode<at::Tensor>(message);
    blobs += static_cast<int>(message.blobs.size());

    REQUIRE(message.total_bytes() <= sent.nbytes() + 64);
    REQUIRE(received.scalar_type() == sent.scalar_type());
    REQUIRE(at::equal(received, sent));
    REQUIRE_FALSE((received.is_conj() || received.is_neg()));
    if (sent.is_non_overlapping_and_dense() && !sent.is_conj() && !sent.is_neg()) {
      REQUIRE(received.strides() == sent.strides());
    }
  }
  CHECK(blobs > 20);
}

TEST_CASE("special dense tensors arrive intact", "[values]") {
  CHECK_FALSE(round_trip(at::Tensor()).defined());
  CHECK(round_trip(at::scalar_tensor(2.5)).item<float>() == 2.5F);
  CHECK(round_trip(at::empty({3, 0, 2})).sizes() == at::IntArrayRef{3, 0, 2});
  CHECK(at::equal(round_trip(at::_efficientzerotensor({4})), at::zeros({4})));
  CHECK(round_trip(at::ones({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast))
            .is_contiguous(at::MemoryFormat::ChannelsLast));
}

TEST_CASE("a tensor keeps its requires-grad flag, and is a leaf if it was one") {
  const at::Tensor leaf = torch::ones({2, 3}, torch::requires_grad());
  CHECK((round_trip(leaf).requires_grad() && round_trip(leaf).is_leaf()));
  for (const at::Tensor& computed : {leaf * 2, leaf.t() * 2, leaf.to_sparse()}) {
    const at::Tensor received = round_trip(computed);
    CHECK((received.requires_grad() && !received.is_leaf() && received.retains_grad()));
    CHECK(received.to_dense().equal(computed.to_dense()));
    CHECK((computed.is_sparse() || received.strides() == computed.strides()));
  }
  CHECK_FALSE(round_trip(torch::ones({2})).requires_grad());
}

TEST_CASE("sparse tensors stay sparse", "[sparse]") {
  at::manual_seed(1);
  const at::Tensor dense = at::randn({200, 300}).relu();
  const at::Tensor uncoalesced =
      at::sparse_coo_tensor(torch::tensor({{1, 1, 0}}), at::randn({3, 2}));
  for (const at::Tensor& sent :
       {dense.to_sparse(), uncoalesced, at::zeros({2, 2}).to_sparse(), dense.to_sparse_csr(),
        dense.to_sparse_csc(), dense.to_sparse_bsr({2, 2}), dense.to_sparse_bsc({2, 2})}) {
    const at::Tensor received = round_trip(sent);
    CHECK(received.layout() == sent.layout());
    CHECK(received._nnz() == sent._nnz());
    CHECK(at::equal(received.to_dense(), sent.to_dense()));
    if (sent.is_sparse()) {
      CHECK(received.is_coalesced() == sent.is_coalesced());
    }
  }
}

TEST_CASE("an unsupported kind of tensor is named", "[sparse]") {
  using Catch::Matchers::ContainsSubstring;
  CHECK_THROWS_WITH(encode(at::empty({1}, at::kMeta)), ContainsSubstring("device meta"));
  CHECK_THROWS_WITH(encode(torch::nested::nested_tensor({at::ones({1}), at::ones({2})})),
                    ContainsSubstring("nested"));
}

TEST_CASE("a tensor that lies about itself is refused", "[bad_messages]") {
  REQUIRE_FALSE(is_refused<at::Tensor>(dense_message({2, 3}, {1, 2}, 24)));
  CHECK(is_refused<at::Tensor>(dense_message({2, 3}, {1, 2}, 23)));
  CHECK(is_refused<at::Tensor>(dense_message({2, 3}, {1000, 1}, 24)));
  CHECK(is_refused<at::Tensor>(dense_message({2, 3}, {0, 1}, 24)));
  CHECK(is_refused<at::Tensor>(dense_message({2, 3}, {1}, 24)));
  CHECK(is_refused<at::Tensor>(dense_message({1ULL << 40U}, {1}, 0)));
  CHECK(is_refused<at::Tensor>(dense_message({1ULL << 32U, 1ULL << 32U}, {1ULL << 32U, 1}, 0)));
  CHECK(is_refused<at::Tensor>(dense_message({UINT64_MAX}, {1}, 0)));
  CHECK(is_refused<at::Tensor>(dense_message({1}, {1}, 1, at::kQInt8)));
  CHECK(is_refused<at::Tensor>(dense_message({1}, {1}, 4, at::ScalarType::Undefined)));

  detail::Message short_blob = encode(at::zeros({100'000}));
  short_blob.blobs.at(0).size -= 4;
  CHECK(is_refused<at::Tensor>(short_blob));

  const at::Tensor outside =
      at::_sparse_coo_tensor_unsafe(torch::tensor({{9}}), at::ones({1}), {2});
  CHECK(is_refused<at::Tensor>(encode(outside)));
}

TEST_CASE("a tensor for a device that is absent or cannot be is refused", "[bad_messages]") {
  const auto sent_to = [](c10::Device device) {
    const DeviceMap map{{at::kCPU, device}};
    Writer out;
    out.set_device_map(map);
    out.write(at::ones({3}));
    return std::move(out).take();
  };
  using Catch::Matchers::ContainsSubstring;
  CHECK_THROWS_WITH(decode<at::Tensor>(sent_to({at::kCUDA, 99})), ContainsSubstring("cuda:99"));
  CHECK(is_refused<at::Tensor>(sent_to({at::kCUDA, 99})));
  CHECK(is_refused<at::Tensor>(sent_to(at::kMeta)));
}

TEST_CASE("a damaged tensor is either read or refused", "[bad_messages]") {
  at::manual_seed(2);
  const at::Tensor dense = at::randn({2, 3}).relu();
  int refused = 0;
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (const at::Tensor& tensor : {dense.t(), dense.to_sparse(), dense.to_sparse_csr()}) {
    const detail::Message message = encode(tensor);
    for (int round = 0; round < 300; ++round) {
      refused += is_refused<at::Tensor>(with_a_byte_changed(message, random)) ? 1 : 0;
    }
  }
  CHECK(refused > 200);
}

TEST_CASE("the limits on tensors and bytes hold", "[bad_messages]") {
  const std::vector three(3, at::zeros({1000}));
  CHECK_THROWS_AS(encode(three, {.max_tensors = 2}), UsageError);
  CHECK_THROWS_AS(encode(three, {.max_message_bytes = 10'000}), UsageError);
  CHECK_THROWS_AS(decode<std::vector<at::Tensor>>(encode(three), {.max_tensors = 2}),
                  ProtocolError);
}

}  // namespace tensorcall::test
