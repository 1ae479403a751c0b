#include <tensorcall/train/functions.h>
#include <tensorcall/train/modules/module_weights.h>
#include <tensorcall/train/modules/tied_weights.h>
#include <tensorcall/train/optim/libtorch_optimizers.h>
#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/train/optim/save.h>
#include <tensorcall/train/optim/worker_state.h>
#include <tensorcall/train/pipeline/training_step.h>
#include <tensorcall/train/step_lock.h>

namespace tensorcall::detail {

Registry with_training_functions(Registry registry) {
  PipelineStage::add_to(registry);
  ModuleWeights::add_to(registry);
  OptimizerShard::add_to(registry);
  Save::add_to(registry);
  add_worker_state_functions(registry);
  add_libtorch_optimizers(registry);
  add_tie_functions(registry);
  add_training_step_functions(registry);
  add_step_lock_functions(registry);
  return registry;
}

}  // namespace tensorcall::detail
