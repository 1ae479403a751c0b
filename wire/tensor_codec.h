#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/codec.h>

namespace tensorcall {
namespace detail {

// The names of the leaves that stand for a computed tensor, and for a leaf, which arrived outside
// an autograd context. A gradient that reaches one never gets back to the sender.
inline constexpr const char* kUnrecordedResult = "a result received outside a context";
inline constexpr const char* kUnrecordedCopy = "a leaf received outside a context";

}  // namespace detail

/// Dense and sparse tensors. Only the visible elements travel, and dense layouts keep their
/// strides. The call's device map says where each arrives.
template <>
struct Codec<at::Tensor> {
  static constexpr std::string_view name = "tensor";
  static void encode(Writer& out, const at::Tensor& tensor);
  static at::Tensor decode(Reader& in);
};

template <>
struct Codec<c10::Device> {
  static constexpr std::string_view name = "device";
  static void encode(Writer& out, c10::Device device);
  static c10::Device decode(Reader& in);
};

}  // namespace tensorcall
