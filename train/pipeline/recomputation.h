#pragma once

#include <mutex>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <tensorcall/train/modules/module_device.h>

namespace tensorcall::detail {

/// What a module's forward pass started from, so that it can be run again with the same result: its
/// buffers, and the states of the random generators. Use it only in the module's turn.
class Recomputation {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// Runs `forward` for the first time. The caller holds the generators' lock.
  Recomputation(const torch::nn::Module& module, c10::function_ref<void()> forward);

  /// Runs `forward` again, lets go of the lock, and runs `backward`. Only the latter can change a
  /// buffer, and neither the generators. Throws an Error if other threads' random numbers have come
  /// between those of the module.
  void replay(Lock generators, c10::function_ref<void()> forward,
              c10::function_ref<void()> backward) const;

  /// The generators are the whole process's. So all forward passes of a recomputing pipeline hold
  /// this lock, also those that will not be run again. Take it before the module's turn, since a
  /// forward pass may wait for the turn of another stage.
  static Lock lock_generators();

 private:
  struct Draws {
    at::Generator generator;
    at::Tensor state_before;
    at::Tensor state_after;
  };
  struct Buffer {
    at::Tensor tensor;
    at::Tensor value;
  };

  void repeat_draws(c10::function_ref<void()> forward) const;

  /// Only the generators that the first run advanced are listed.
  std::vector<Draws> draws_;
  std::vector<Buffer> buffers_;
};

}  // namespace tensorcall::detail
