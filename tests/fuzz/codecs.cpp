// Every codec that the library brings. What one accepts must be sound, and must survive being sent
// on.
//
// An input is a byte that chooses the type, the sizes of up to two blobs, and the body. libtorch is
// not instrumented, so nothing would lead the fuzzer through its checks of a sparse tensor: one
// more choice of type reads the input as a recipe for a sparse tensor whose parts are each
// well-formed.

#include <cstring>
#include <deque>
#include <map>
#include <set>

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include <tensorcall/wire/pack.h>

#include "target.h"

namespace tensorcall::fuzz {
namespace {

using detail::Bytes;
using detail::Message;

constexpr Limits kCodecLimits{.max_tensors = 16, .max_depth = 32};
constexpr size_t kBlobStep = size_t{4} << 10U;

struct Nothing {};
struct Tree {
  int16_t label;
  std::vector<Tree> children;
};
struct Everything {
  bool flag;
  std::string text;
  std::vector<float> numbers;
  std::deque<std::optional<bool>> votes;
  std::vector<Nothing> nothings;
  std::map<std::string, std::set<int8_t>> sets;
  std::variant<Nothing, uint64_t, std::pair<char, std::string>> choice;
  std::array<std::complex<double>, 2> pair;
  std::tuple<std::chrono::milliseconds, detail::Failure> failure;
};
using Tensors = std::vector<std::optional<at::Tensor>>;

template <class T>
Message encoded(const T& value) {
  Writer out(kCodecLimits);
  out.write(value);
  return std::move(out).take();
}

template <class T>
T decoded(Message message) {
  Reader in(std::move(message), kCodecLimits);
  return detail::unpack<T>(in);
}

void check_dense(const at::Tensor& tensor) {
  if (tensor.numel() == 0) {
    return;
  }
  auto last = static_cast<uint64_t>(tensor.storage_offset());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    last += static_cast<uint64_t>(tensor.size(d) - 1) * static_cast<uint64_t>(tensor.stride(d));
  }
  require((last + 1) * tensor.itemsize() <= tensor.storage().nbytes(), "elements lie in storage");
}

void check_indices(const at::Tensor& indices, int64_t bound) {
  check_dense(indices);
  if (indices.numel() != 0) {
    require(indices.min().item().toLong() >= 0 && indices.max().item().toLong() < bound,
            "indices lie in the tensor");
  }
}

/// libtorch's kernels trust all this.
void check(const at::Tensor& received) {
  if (!received.defined()) {
    return;
  }
  const at::Tensor tensor = received.detach();
  const c10::Layout layout = tensor.layout();
  if (layout == c10::kStrided) {
    check_dense(tensor);
  } else if (layout == c10::kSparse) {
    check_dense(tensor._values());
    for (int64_t d = 0; d < tensor.sparse_dim(); ++d) {
      check_indices(tensor._indices()[d], tensor.size(d));
    }
  } else {
    const bool by_row = layout == c10::kSparseCsr || layout == c10::kSparseBsr;
    const at::Tensor plain = by_row ? tensor.col_indices() : tensor.row_indices();
    check_dense(tensor.values());
    check_indices(by_row ? tensor.crow_indices() : tensor.ccol_indices(), plain.size(-1) + 1);
    check_indices(plain, tensor.size(plain.dim() - (by_row ? 0 : 1)));
  }
}

template <class T>
Refusal run_codec(Message message) {
  std::optional<T> value;
  if (Refusal refusal = refusal_of([&] { value = decoded<T>(std::move(message)); })) {
    return refusal;
  }
  if constexpr (std::is_same_v<T, at::Tensor>) {
    check(*value);
  }
  const Message again = encoded(*value);
  require(encoded(decoded<T>(again)).body == again.body, "a value is sent on unchanged");
  return std::nullopt;
}

/// Mostly small, and now and then one that invites an overflow or a large allocation.
uint64_t extent_from(Input& recipe) {
  const uint8_t byte = recipe.byte();
  return byte < 192 ? byte % 6 : (uint64_t{1} << ((byte - 192U) / 2 * 2)) - byte % 2;
}

std::vector<uint64_t> write_shape(Writer& out, Input& recipe) {
  std::vector<uint64_t> sizes(recipe.byte() % 6);
  out.write_size(sizes.size());
  for (uint64_t& size : sizes) {
    out.write_size(size = extent_from(recipe));
  }
  return sizes;
}

void write_part(Writer& out, Input& recipe) {
  const uint8_t choice = recipe.byte();
  const auto dtype = static_cast<c10::ScalarType>(choice % 32);
  out.write(dtype);
  const std::vector<uint64_t> sizes = write_shape(out, recipe);
  std::vector<uint64_t> strides(sizes.size());
  uint64_t elements = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t d = choice < 128 ? sizes.size() - 1 - i : i;
    strides[d] = elements;
    elements *= sizes[d];
  }
  out.write_size(strides.size());
  std::ranges::for_each(strides, [&](uint64_t stride) { out.write_size(stride); });
  for (uint64_t i = 0; i < std::min<uint64_t>(elements, 256); ++i) {
    const std::array<int64_t, 2> element{static_cast<int64_t>(recipe.byte() ^ 0x80U) - 0x80, 0};
    out.write_bytes(element.data(), c10::elementSize(dtype));
  }
}

Refusal run_recipe(Message message) {
  constexpr uint8_t kCoo = 2;
  Input recipe(message.body);
  Writer out;
  const auto form = static_cast<uint8_t>(kCoo + recipe.byte() % 5);
  const uint8_t flags = recipe.byte();
  out.write(form);
  out.write((flags & 1U) != 0);
  write_shape(out, recipe);
  if (form == kCoo) {
    out.write((flags & 2U) != 0);
  }
  for (int part = 0; part < (form == kCoo ? 2 : 3); ++part) {
    write_part(out, recipe);
  }
  return run_codec<at::Tensor>(std::move(out).take());
}

enum class Choice : uint8_t { Tensor, Tensors, Everything, Tree, Device, Recipe };
constexpr std::array kRuns{run_codec<at::Tensor>, run_codec<Tensors>,     run_codec<Everything>,
                           run_codec<Tree>,       run_codec<c10::Device>, run_recipe};

Refusal run_codecs(std::string_view bytes) {
  Input input(bytes);
  const auto run = kRuns[input.byte() % kRuns.size()];
  Message message;
  for (int blob = 0; blob < 2; ++blob) {
    if (const size_t steps = input.byte() % 32; steps != 0) {
      const size_t size = detail::kMaxInlineTensorBytes + steps * kBlobStep;
      c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                           c10::GetCPUAllocator());
      std::memset(storage.mutable_data(), 0, size);
      message.blobs.push_back({std::move(storage), 0, size});
    }
  }
  message.body = input.rest();
  return run(std::move(message));
}

template <class T>
std::string seed(Choice choice, const T& value) {
  const Message message = encoded(value);
  Bytes start{static_cast<char>(choice), 0, 0};
  for (size_t i = 0; i < message.blobs.size(); ++i) {
    start.at(1 + i) =
        static_cast<char>((message.blobs[i].size - detail::kMaxInlineTensorBytes) / kBlobStep);
  }
  return start + message.body;
}

/// The recipe for a small sparse tensor whose numbers are integers.
std::string recipe_seed(char form, const at::Tensor& tensor, const std::vector<at::Tensor>& parts) {
  Bytes recipe{static_cast<char>(Choice::Recipe), 0, 0, form, 2};
  const auto add_shape = [&](const at::Tensor& of) {
    recipe += static_cast<char>(of.dim());
    std::ranges::for_each(of.sizes(), [&](int64_t size) { recipe += static_cast<char>(size); });
  };
  add_shape(tensor);
  for (const at::Tensor& part : parts) {
    recipe += static_cast<char>(part.scalar_type());
    add_shape(part);
    const at::Tensor bytes = part.to(at::kChar).contiguous();
    recipe.append(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  }
  return recipe;
}

std::vector<std::string> codecs_seeds() {
  const at::Tensor square = at::arange(16).remainder(3).reshape({4, 4}).to(at::kFloat);
  const at::Tensor large = at::zeros({17, 1024});
  std::vector<std::string> seeds;
  for (const at::Tensor& tensor :
       {at::Tensor(), square.t(), square[0][0], at::zeros({2, 0, 3}), large, large.t(),
        square.clone().requires_grad_(), square.to(at::kBool), square.to(at::kBFloat16),
        square.to(at::kComplexFloat),
        square.view({1, 4, 2, 2}).contiguous(at::MemoryFormat::ChannelsLast)}) {
    seeds.push_back(seed(Choice::Tensor, tensor));
  }
  for (const at::Tensor& dense : {square, at::zeros({2, 2}), square.expand({2, 4, 4})}) {
    for (const at::Tensor& coo : {dense.to_sparse(), dense.to_sparse(1)}) {
      seeds.push_back(seed(Choice::Tensor, coo));
      if (coo._nnz() < 6) {
        seeds.push_back(recipe_seed(0, coo, {coo._indices(), coo._values()}));
      }
    }
    const at::Tensor corner = dense.narrow(-1, 0, 2).narrow(-2, 0, 2);
    char form = 0;
    for (const at::Tensor& sparse : {corner.to_sparse_csr(), corner.to_sparse_csc(),
                                     dense.to_sparse_bsr({2, 2}), dense.to_sparse_bsc({2, 2})}) {
      const bool by_row = ++form % 2 == 1;
      seeds.push_back(seed(Choice::Tensor, sparse));
      seeds.push_back(
          recipe_seed(form, sparse,
                      {by_row ? sparse.crow_indices() : sparse.ccol_indices(),
                       by_row ? sparse.col_indices() : sparse.row_indices(), sparse.values()}));
    }
  }
  seeds.push_back(seed(Choice::Tensors, Tensors{large, std::nullopt, square.to_sparse(), large}));
  seeds.push_back(seed(Choice::Everything, Everything{}));
  seeds.push_back(seed(Choice::Everything, Everything{true,
                                                      "text",
                                                      {1, 2},
                                                      {true, std::nullopt},
                                                      {{}, {}},
                                                      {{"a", {1, 2}}, {"b", {}}},
                                                      std::pair('c', std::string("d")),
                                                      {},
                                                      {}}));
  seeds.push_back(seed(Choice::Tree, Tree{1, {{2, {{3, {}}}}, {4, {}}}}));
  seeds.push_back(seed(Choice::Device, c10::Device("cuda:1")));
  return seeds;
}

}  // namespace

Target codecs_target() {
  return {"codecs", run_codecs, codecs_seeds};
}

}  // namespace tensorcall::fuzz
