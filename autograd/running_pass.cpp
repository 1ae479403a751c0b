#include <atomic>

#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/running_pass.h>

namespace tensorcall::detail {
namespace {

std::atomic<StepWrapper> step_wrapper = nullptr;

}  // namespace

bool is_running_node() {
  return BackwardInterceptor::current() != nullptr;
}

void set_step_wrapper(StepWrapper wrapper) {
  step_wrapper = wrapper;
}

void take_step(c10::function_ref<void()> step) {
  const StepWrapper wrapper = step_wrapper.load(std::memory_order_acquire);
  wrapper != nullptr ? wrapper(step) : step();
}

}  // namespace tensorcall::detail
