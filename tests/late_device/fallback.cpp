#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "late_device/kernels.h"

namespace tensorcall::test::late {
namespace {

// A copy of `value` with `change` applied to each tensor in it.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, change));
  }
  return list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// The index of the argument that a written result is.
std::size_t index_behind(const c10::OperatorHandle& op, const c10::Argument& result) {
  const auto& formals = op.schema().arguments();
  const auto found = std::ranges::find_if(formals, [&](const c10::Argument& formal) {
    return is_written(formal) && *formal.alias_info() == *result.alias_info();
  });
  return found - formals.begin();
}

void refuse_views(const c10::OperatorHandle& op) {
  for (const c10::Argument& result : op.schema().returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(result.alias_info() == nullptr || is_written(result),
                                "the late device has no kernel for the view ", op.schema().name());
  }
}

// One call of an operator, with its arguments as the CPU's kernel needs them.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack arguments)
      : op_(op), arguments_(std::move(arguments)) {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      const c10::IValue& value = arguments_[i];
      if (value.isDevice()) {
        meet(resolve(value.toDevice()));
        stack_.emplace_back(c10::Device(c10::kCPU));
        continue;
      }
      const bool written = is_written(op_.schema().arguments()[i]);
      const bool indices = value.isOptionalTensorList();
      stack_.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        return tensor.is_cpu() ? snapshot(tensor, !written && (indices || tensor.dim() == 0))
                               : stand_in(tensor, written);
      }));
    }
  }

  // Returns the operator's results.
  torch::jit::Stack run() {
    const c10::Device device = device_.value_or(current_device());
    TORCH_CHECK(!has_host_operand_, "Expected all tensors to be on the same device, but ",
                op_.schema().name(), " got ", device, " and cpu");
    const c10::Stream stream = current_stream(device);
    if (can_be_queued()) {
      enqueue(stream, uses_, [op = op_, stack = stack_, outputs = output_shapes()]() mutable {
        call(op, stack);
        for (const auto& [alias, sizes] : outputs) {
          TORCH_CHECK(alias.sizes() == sizes, op.schema().name(), " resized its output late");
        }
      });
    } else {
      synchronize(stream);
      call(op_, stack_);
      for (const Operand& operand : operands_) {
        if (operand.written && operand.tensor.numel() == 0) {
          operand.tensor.resize_(operand.host.sizes()).copy_(operand.host);
        }
      }
    }

    torch::jit::Stack results;
    for (const c10::Argument& result : op_.schema().returns()) {
      results.push_back(is_written(result)
                            ? arguments_.at(index_behind(op_, result))
                            : map_tensors(stack_[results.size()], [&](const at::Tensor& tensor) {
                                return deliver(tensor, device);
                              }));
    }
    return results;
  }

 private:
  struct Operand {
    at::Tensor tensor;
    at::Tensor host;
    bool written;
  };

  static void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView plain;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }

  void meet(c10::Device device) {
    TORCH_CHECK(!device_ || device_ == device,
                "Expected all tensors to be on the same device, but ", op_.schema().name(), " got ",
                *device_, " and ", device);
    device_ = device;
  }

  // A CPU operand is read when the operator is called, as a kernel's launch reads it.
  at::Tensor snapshot(const at::Tensor& tensor, bool allowed) {
    has_host_operand_ |= !allowed;
    at::Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }

  at::Tensor stand_in(const at::Tensor& tensor, bool written) {
    meet(tensor.device());
    for (Operand& known : operands_) {
      if (known.tensor.is_same(tensor)) {
        known.written |= written;
        return known.host;
      }
    }
    // An empty tensor may be an output that the kernel is to resize, and an alias cannot grow.
    const at::Tensor alias = host_alias(tensor);
    operands_.push_back({tensor, tensor.numel() == 0 ? alias.clone() : alias, written});
    uses_.push_back(block_of(tensor));
    return operands_.back().host;
  }

  // Random operators draw from the CPU's generator, so they keep the order of their calls.
  [[nodiscard]] bool can_be_queued() const {
    const auto written = [](const Operand& operand) { return operand.written; };
    const auto unsized = [](const Operand& operand) {
      return operand.written && operand.tensor.numel() == 0;
    };
    return std::ranges::all_of(op_.schema().returns(), is_written) &&
           std::ranges::any_of(operands_, written) && std::ranges::none_of(operands_, unsized) &&
           !op_.hasTag(at::Tag::nondeterministic_seeded);
  }

  [[nodiscard]] std::vector<std::pair<at::Tensor, std::vector<std::int64_t>>> output_shapes()
      const {
    std::vector<std::pair<at::Tensor, std::vector<std::int64_t>>> shapes;
    for (const Operand& operand : operands_) {
      if (operand.written) {
        shapes.emplace_back(operand.host, operand.host.sizes().vec());
      }
    }
    return shapes;
  }

  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  torch::jit::Stack stack_;
  std::vector<Operand> operands_;
  Blocks uses_;
  std::optional<c10::Device> device_;
  bool has_host_operand_ = false;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_views(op);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "neither the late device nor the CPU has ", op.schema().name());
  const at::AutoDispatchBelowADInplaceOrView plain;
  HostCall call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (c10::IValue& result : call.run()) {
    stack->push_back(std::move(result));
  }
}

// A sparse operator may replace its operands' parts, so it gets copies of them and not aliases.
void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_views(op);
  const at::AutoDispatchBelowADInplaceOrView plain;
  const auto& formals = op.schema().arguments();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, formals.size());
  c10::Device device = current_device();
  torch::jit::Stack copies;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (const c10::IValue& argument : arguments) {
    const auto fetch = [&](const at::Tensor& tensor) {
      device = tensor.is_cpu() ? device : tensor.device();
      at::Tensor copy = tensor.cpu();
      if (is_written(formals[copies.size()])) {
        written.emplace_back(tensor, copy);
      }
      return copy;
    };
    copies.push_back(argument.isDevice() ? c10::Device(c10::kCPU) : map_tensors(argument, fetch));
  }

  op.callBoxed(copies);
  for (const auto& [tensor, copy] : written) {
    (tensor.is_sparse() ? tensor : tensor.resize_(copy.sizes())).copy_(copy);
  }
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const c10::Argument& result = op.schema().returns()[i];
    stack->push_back(is_written(result) ? arguments.at(index_behind(op, result))
                                        : map_tensors(copies[i], [&](const at::Tensor& tensor) {
                                            return tensor.to(device);
                                          }));
  }
}

}  // namespace

void add_sparse_fallback(torch::Library& table) {
  table.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_copies>());
}

void add_fallback(torch::Library& table) {
  table.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace tensorcall::test::late
