#include <array>
#include <optional>
#include <tuple>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/zeros_like.h>

#include "late_device/kernels.h"

namespace tensorcall::test::late {
namespace {

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using OptionalTensor = std::optional<at::Tensor>;

bool given(const OptionalTensor& tensor) {
  return tensor && tensor->defined();
}

at::Tensor read_now(const at::Tensor& tensor, c10::Device device) {
  TORCH_CHECK(tensor.device() == device,
              "Expected all tensors to be on the same device, but a convolution got ", device,
              " and ", tensor.device());
  synchronize(current_stream(device));
  return host_alias(tensor);
}

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                    bool transposed, at::IntArrayRef output_padding, std::int64_t groups) {
  const c10::Device device = input.device();
  return deliver(at::convolution(read_now(input, device), read_now(weight, device),
                                 given(bias) ? read_now(*bias, device) : at::Tensor(), stride,
                                 padding, dilation, transposed, output_padding, groups),
                 device);
}

ThreeTensors convolve_backward(const at::Tensor& gradient, const at::Tensor& input,
                               const at::Tensor& weight, at::IntArrayRef stride,
                               at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                               at::IntArrayRef output_padding, std::int64_t groups,
                               std::array<bool, 3> wanted) {
  const c10::Device device = input.device();
  const std::int64_t channels = gradient.size(1);
  const auto [for_input, for_weight, for_bias] =
      at::convolution_backward(read_now(gradient, device), read_now(input, device),
                               read_now(weight, device), at::IntArrayRef(channels), stride, padding,
                               dilation, transposed, output_padding, groups, wanted);
  return {deliver(for_input, device), deliver(for_weight, device), deliver(for_bias, device)};
}

// Returns the hidden state, the cell, and the four gates for the backward pass.
ThreeTensors lstm_cell(const at::Tensor& from_input, const at::Tensor& from_hidden,
                       const at::Tensor& cell, const OptionalTensor& input_bias,
                       const OptionalTensor& hidden_bias) {
  at::Tensor sums = from_input + from_hidden;
  if (given(input_bias)) {
    sums = sums + *input_bias + hidden_bias.value();
  }
  const auto parts = sums.chunk(4, 1);
  const at::Tensor in = parts[0].sigmoid();
  const at::Tensor forget = parts[1].sigmoid();
  const at::Tensor candidate = parts[2].tanh();
  const at::Tensor out = parts[3].sigmoid();
  const at::Tensor next = forget * cell + in * candidate;
  return {out * next.tanh(), next, at::cat({in, forget, candidate, out}, 1)};
}

// Returns the gradients of the gates' sums, of the previous cell and of each bias.
ThreeTensors lstm_cell_backward(const OptionalTensor& hidden_gradient,
                                const OptionalTensor& cell_gradient, const at::Tensor& cell,
                                const at::Tensor& next, const at::Tensor& gates, bool has_bias) {
  const auto parts = gates.chunk(4, 1);
  const at::Tensor& in = parts[0];
  const at::Tensor& forget = parts[1];
  const at::Tensor& candidate = parts[2];
  const at::Tensor& out = parts[3];
  const at::Tensor squashed = next.tanh();
  const at::Tensor for_hidden = given(hidden_gradient) ? *hidden_gradient : at::zeros_like(next);
  at::Tensor for_next = for_hidden * out * (1 - squashed.square());
  if (given(cell_gradient)) {
    for_next = for_next + *cell_gradient;
  }
  const at::Tensor for_sums =
      at::cat({for_next * candidate * in * (1 - in), for_next * cell * forget * (1 - forget),
               for_next * in * (1 - candidate.square()), for_hidden * squashed * out * (1 - out)},
              1);
  return {for_sums, for_next * forget, has_bias ? for_sums.sum(0) : at::Tensor()};
}

}  // namespace

void add_layer_kernels(torch::Library& table) {
  table.impl("convolution_overrideable", &convolve);
  table.impl("convolution_backward_overrideable", &convolve_backward);
  table.impl("_thnn_fused_lstm_cell", &lstm_cell);
  table.impl("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
}

}  // namespace tensorcall::test::late
