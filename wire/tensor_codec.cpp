#include <array>
#include <utility>

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/dense_tensor.h>
#include <tensorcall/wire/scalar_codecs.h>
#include <tensorcall/wire/sparse_parts.h>
#include <tensorcall/wire/tensor_codec.h>

namespace tensorcall {
namespace {

using detail::read_dense;

/// A tensor that leaves or reaches a device starts with `Placed` and both devices, then its form.
enum class Form : uint8_t { Undefined, Dense, Coo, Csr, Csc, Bsr, Bsc, Placed };

/// Whether a tensor requires gradients, and if so whether it comes from an operation.
enum class History : uint8_t { Constant, Leaf, Computed };

constexpr std::array<std::pair<Form, c10::Layout>, 6> kLayouts{{{Form::Dense, c10::kStrided},
                                                                {Form::Coo, c10::kSparse},
                                                                {Form::Csr, c10::kSparseCsr},
                                                                {Form::Csc, c10::kSparseCsc},
                                                                {Form::Bsr, c10::kSparseBsr},
                                                                {Form::Bsc, c10::kSparseBsc}}};

Form form_of(const at::Tensor& tensor) {
  const auto refuse = [](const std::string& kind) {
    return UsageError("cannot send " + kind + "; convert it to a dense or sparse CPU tensor first");
  };
  if (tensor.is_nested()) {
    throw refuse("a nested tensor");
  }
  if (tensor.is_quantized()) {
    throw refuse("a quantized tensor");
  }
  if (!tensor.is_cpu() && !detail::is_accelerator(tensor.device())) {
    throw refuse("a tensor on device " + tensor.device().str());
  }
  if (std::cmp_greater(tensor.dim(), detail::kMaxDimensions)) {
    throw UsageError("cannot send a tensor of more than 64 dimensions");
  }
  for (const auto& [form, layout] : kLayouts) {
    if (layout == tensor.layout()) {
      return form;
    }
  }
  throw refuse(c10::str("a tensor with layout ", tensor.layout()));
}

c10::Layout layout_of(Form form) {
  for (const auto& [known, layout] : kLayouts) {
    if (known == form) {
      return layout;
    }
  }
  Reader::fail("a tensor has an unknown layout");
}

/// A sparse tensor's parts go to the receiver's CPU, to be checked there: a check that fails on a
/// GPU ruins the process's whole context.
void write_sparse(Writer& out, const at::Tensor& tensor, Form form) {
  detail::write_extents(out, tensor.sizes());
  std::vector<at::Tensor> parts = detail::parts_of_sparse(tensor);
  if (form == Form::Coo) {
    out.write(tensor.is_coalesced());
  } else {
    parts[0] = parts[0].contiguous();
    parts[1] = parts[1].contiguous();
  }
  for (const at::Tensor& part : parts) {
    detail::write_dense(out, part, c10::kCPU);
  }
}

/// A copy to a device is only queued, on the current stream.
at::Tensor moved_to(c10::Device target, at::Tensor tensor) {
  if (tensor.device() == target) {
    return tensor;
  }
  try {
    detail::use_device(target);
    return tensor.to(target, /*non_blocking=*/!target.is_cpu());
  } catch (const std::exception&) {
    throw ProtocolError("cannot put a tensor on " + target.str() + ": " +
                        detail::Failure::thrown(std::current_exception()).message);
  }
}

/// libtorch's check of a compressed tensor reads each row before it has compared the rows' bounds
/// with the number of entries.
void check_row_bounds(const at::Tensor& compressed, const at::Tensor& plain) {
  if (compressed.scalar_type() != at::kInt && compressed.scalar_type() != at::kLong) {
    Reader::fail("a sparse tensor's indices are neither int32 nor int64");
  }
  if (compressed.numel() != 0 &&
      (compressed.min().item().toLong() < 0 || compressed.max().item().toLong() > plain.size(-1))) {
    Reader::fail("a sparse tensor's rows reach outside its entries");
  }
}

at::Tensor read_sparse(Reader& in, c10::Layout layout, c10::Device source, c10::Device target) {
  const c10::DimVector sizes = detail::read_extents(in);
  const c10::DeviceGuard on_target(target);
  const auto read_part = [&] { return moved_to(c10::kCPU, read_dense(in, source)); };
  if (layout == c10::kSparse) {
    const bool coalesced = in.read<bool>();
    const at::Tensor indices = read_part();
    const at::Tensor values = read_part();
    at::_validate_sparse_coo_tensor_args(indices, values, sizes, coalesced);
    return at::_sparse_coo_tensor_unsafe(moved_to(target, indices), moved_to(target, values), sizes,
                                         values.options().layout(layout).device(target), coalesced);
  }
  const at::Tensor compressed = read_part();
  const at::Tensor plain = read_part();
  const at::Tensor values = read_part();
  check_row_bounds(compressed, plain);
  at::_validate_sparse_compressed_tensor_args(compressed, plain, values, sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(moved_to(target, compressed), moved_to(target, plain),
                                              moved_to(target, values), sizes,
                                              values.options().layout(layout).device(target));
}

History history_of(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) {
    return History::Constant;
  }
  return tensor.is_leaf() || !c10::GradMode::is_enabled() ? History::Leaf : History::Computed;
}

void restore_history(Reader& in, at::Tensor& tensor, History history, c10::Device source) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) {
    Reader::fail("a tensor of this dtype cannot require gradients");
  }
  for (const auto& attachment : in.attachments()) {
    if (attachment && attachment->adopt_gradient(tensor, source)) {
      return;
    }
  }
  tensor.set_requires_grad(true);
  torch::autograd::impl::set_name(
      tensor, history == History::Computed ? detail::kUnrecordedResult : detail::kUnrecordedCopy);
  if (history == History::Computed && !tensor.is_inference()) {
    // A leaf could not be changed in place, as the original can. Autograd does not count an unsafe
    // view as a view, so this is a computed tensor without a copy.
    const c10::AutoGradMode recording(true);
    tensor = tensor.layout() == c10::kStrided ? at::_unsafe_view(tensor, tensor.sizes())
                                              : tensor.clone();
    tensor.retain_grad();
  }
}

}  // namespace

void Codec<at::Tensor>::encode(Writer& out, const at::Tensor& tensor) {
  if (const auto* collect = out.collector()) {
    (*collect)(tensor);
    return;
  }
  if (!tensor.defined()) {
    out.write(Form::Undefined);
    return;
  }
  const Form form = form_of(tensor);
  const c10::Device source = tensor.device();
  const c10::Device target = out.target_for(source);
  if (!source.is_cpu() || !target.is_cpu()) {
    out.write(Form::Placed);
    out.write(detail::code_of(source));
    out.write(detail::code_of(target));
  }
  out.write(form);
  out.count_tensor(tensor);
  out.write(history_of(tensor));
  if (form == Form::Dense) {
    detail::write_dense(out, tensor, target);
  } else {
    write_sparse(out, tensor, form);
  }
}

at::Tensor Codec<at::Tensor>::decode(Reader& in) {
  if (in.is_supplied()) {
    return in.take_supplied();
  }
  auto form = in.read<Form>();
  if (form == Form::Undefined) {
    return {};
  }
  c10::Device source = c10::kCPU;
  c10::Device target = c10::kCPU;
  if (form == Form::Placed) {
    source = detail::device_of_code(in.read<uint16_t>());
    target = detail::device_of_code(in.read<uint16_t>());
    form = in.read<Form>();
  }
  target = target.is_cpu() ? in.host_target() : target;
  in.count_tensor();
  const auto history = in.read<History>();
  if (history > History::Computed) {
    Reader::fail("a tensor is neither a constant, a leaf nor computed");
  }
  try {
    at::Tensor tensor = form == Form::Dense ? moved_to(target, read_dense(in, source))
                                            : read_sparse(in, layout_of(form), source, target);
    if (history != History::Constant) {
      restore_history(in, tensor, history, source);
    }
    if (!target.is_cpu()) {
      in.note_device_tensor(tensor);
    }
    return tensor;
  } catch (const c10::Error& error) {
    Reader::fail(std::string("a tensor is invalid: ") + error.what_without_backtrace());
  }
}

void Codec<c10::Device>::encode(Writer& out, c10::Device device) {
  out.write(device.str());
}

c10::Device Codec<c10::Device>::decode(Reader& in) {
  const auto text = in.read<std::string>();
  try {
    return {text};
  } catch (const c10::Error&) {
    Reader::fail("'" + printable(text) + "' is not a device");
  }
}

}  // namespace tensorcall
