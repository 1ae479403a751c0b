#include <atomic>

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/engine.h>

#include <tensorcall/autograd/engine.h>

namespace tensorcall::detail {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::GraphTask;
using torch::autograd::variable_list;

class WorkNode final : public torch::autograd::Node {
 public:
  WorkNode(c10::function_ref<void()> work, const at::Tensor& input) : work_(work) {
    add_input_metadata(input);
  }

  /// The pass of libtorch's that runs this node.
  GraphTask* task = nullptr;
  std::vector<std::function<void()>> callbacks;

 private:
  variable_list apply(variable_list&& /*gradients*/) override {
    work_();
    if (task != nullptr) {
      const std::scoped_lock lock(task->final_callbacks_lock_);
      callbacks.swap(task->final_callbacks_);
    }
    return {};
  }

  c10::function_ref<void()> work_;
};

thread_local BackwardInterceptor* interceptor_of_this_thread = nullptr;

/// This is the engine that libtorch had before the first interceptor came, or null until then.
std::atomic<Engine*> displaced_engine = nullptr;

Engine& libtorch_engine() {
  Engine& current = Engine::get_default_engine();
  Engine* const displaced = displaced_engine;
  return displaced != nullptr && interceptor_of_this_thread != nullptr ? *displaced : current;
}

/// What libtorch takes for its engine on a thread that is running a node of a context's pass. It
/// has no threads of its own, and passes on all but `backward()`.
template <class... Later>
class BasicStandIn final : public Engine {
 public:
  static BasicStandIn& instance() {
    static auto& engine = *new BasicStandIn;
    return engine;
  }

  variable_list execute(const edge_list& roots, const variable_list& gradients, bool retain_graph,
                        bool create_graph, bool accumulate, const edge_list& chosen,
                        Later... later) override {
    BackwardInterceptor* const interceptor = interceptor_of_this_thread;
    if (!accumulate || interceptor == nullptr) {
      return libtorch_engine().execute(roots, gradients, retain_graph, create_graph, accumulate,
                                       chosen, later...);
    }
    interceptor->backward(roots, gradients, retain_graph, create_graph, chosen);
    return {};
  }

  /// The base class makes a graph task, and shows it to `execute_with_graph_task`. libtorch offers
  /// no other way to the task's callbacks.
  void execute_work(const NodePtr& work, const at::Tensor& input, bool retain_graph) {
    Engine::execute({{work, 0}}, {input}, retain_graph, /*create_graph=*/false,
                    /*accumulate_grad=*/true);
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<GraphTask>& task, NodePtr root,
      torch::autograd::InputBuffer&& input) override {
    if (auto* work = dynamic_cast<WorkNode*>(root.get())) {
      work->task = task.get();
    }
    return libtorch_engine().execute_with_graph_task(task, std::move(root), std::move(input));
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return libtorch_engine().make_anomaly_metadata();
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return libtorch_engine().get_default_saved_variable_hooks();
  }
};

using StandInEngine = decltype(with_later_arguments_of<BasicStandIn>(&Engine::execute));

}  // namespace

std::vector<std::function<void()>> run_in_graph_task(bool retain_graph,
                                                     c10::function_ref<void()> work) {
  static const auto& input = *new at::Tensor(at::detail::empty_cpu({}, at::kFloat));  // Never read.
  const NodePtr node = make_node<WorkNode>(work, input);
  StandInEngine::instance().execute_work(node, input, retain_graph);
  return std::move(static_cast<WorkNode&>(*node).callbacks);
}

bool operators_are_self_contained() {
  const auto* const wanted = torch::autograd::get_current_graph_task_exec_info();
  return &libtorch_engine() == &Engine::get_base_engine() && (wanted == nullptr || wanted->empty());
}

BackwardInterceptor* BackwardInterceptor::current() {
  return interceptor_of_this_thread;
}

BackwardInterceptor* BackwardInterceptor::exchange(BackwardInterceptor* interceptor) {
  BackwardInterceptor* const outer = std::exchange(interceptor_of_this_thread, interceptor);
  // This is checked each time, because loading Python's torch installs an engine of its own.
  if (Engine& current = Engine::get_default_engine();
      interceptor != nullptr && &current != &StandInEngine::instance()) {
    displaced_engine = &current;
    torch::autograd::set_default_engine_stub([]() -> Engine& {
      return interceptor_of_this_thread != nullptr ? StandInEngine::instance() : *displaced_engine;
    });
  }
  return outer;
}

}  // namespace tensorcall::detail
