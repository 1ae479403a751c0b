#include <ATen/ops/stack.h>

#include <tensorcall/agent/batching/stacking.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {
namespace {

std::vector<at::Tensor> rows_of(const at::Tensor& tensor, size_t calls) {
  if (!tensor.defined()) {
    return std::vector<at::Tensor>(calls);
  }
  if (tensor.dim() == 0 || std::cmp_not_equal(tensor.size(0), calls)) {
    throw UsageError(c10::str("a batch of ", calls, calls == 1 ? " call" : " calls",
                              " gave a tensor of shape ", tensor.sizes(),
                              "; its first dimension must be the batch's size"));
  }
  std::vector<at::Tensor> rows = tensor.unbind(0);
  for (at::Tensor& row : rows) {
    row = row.clone();  // A view would keep the whole batch alive, and change with it.
  }
  return rows;
}

}  // namespace

bool can_stack(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) {
    return a.defined() == b.defined();
  }
  // A nested tensor has no sizes. It gets a batch of its own, and the error that stacking gives.
  return !a.is_nested() && !b.is_nested() && a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
         a.device() == b.device() && a.layout() == b.layout() &&
         a.requires_grad() == b.requires_grad() &&
         (!a.is_sparse() || a.sparse_dim() == b.sparse_dim());
}

Value stack_arguments(const BatchFunction& function, const std::vector<Value>& calls) {
  const std::vector<at::Tensor*> stacked = function.argument_tensors(calls.front());
  std::vector<std::vector<at::Tensor>> rows(stacked.size());
  for (const Value& arguments : calls) {
    const std::vector<at::Tensor*> tensors = function.argument_tensors(arguments);
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i].push_back(std::move(*tensors.at(i)));
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].front().defined()) {
      *stacked[i] = at::stack(rows[i]);
    }
  }
  return calls.front();
}

std::vector<Value> split_result(const BatchFunction& function, const Value& result, size_t calls) {
  const std::vector<at::Tensor*> tensors = function.result_tensors(result);
  std::vector<std::vector<at::Tensor>> rows;
  rows.reserve(tensors.size());
  for (const at::Tensor* tensor : tensors) {
    rows.push_back(rows_of(*tensor, calls));
  }
  std::vector<Value> results(calls);
  for (size_t call = 0; call < calls; ++call) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      *tensors[i] = std::move(rows[i][call]);
    }
    results[call] = result.copy();
  }
  return results;
}

}  // namespace tensorcall::detail
