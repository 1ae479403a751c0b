#pragma once

// Where a context's pass meets libtorch's own backward engine.

#include <functional>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/autograd/libtorch_versions.h>

namespace tensorcall::detail {

/// Calls `work` as the only node of a backward pass of libtorch's own, whose state nodes and hooks
/// may ask for. Returns the callbacks that they queued, none of which has run.
std::vector<std::function<void()>> run_in_graph_task(bool retain_graph,
                                                     c10::function_ref<void()> work);

/// Returns whether the nodes of libtorch's operators can run on this thread with no graph task, and
/// are sure to run none of a user's code. With Python loaded they may run hooks of saved tensors.
/// Under `torch::autograd::grad` they would skip the work that its task does not want.
bool operators_are_self_contained();

/// Stands in for libtorch's engine when a thread calls `backward()`.
class BackwardInterceptor {
 public:
  virtual ~BackwardInterceptor() = default;

  /// Returns null on a thread that keeps libtorch's engine.
  static BackwardInterceptor* current();
  /// Makes this thread's calls go to `interceptor`, and returns the one that it had.
  static BackwardInterceptor* exchange(BackwardInterceptor* interceptor);

  /// Does what `backward()` was asked to. `chosen` are its `inputs`, if it had any.
  virtual void backward(const torch::autograd::edge_list& roots,
                        const std::vector<at::Tensor>& gradients, bool retain_graph,
                        bool create_graph, const torch::autograd::edge_list& chosen) = 0;
};

}  // namespace tensorcall::detail
