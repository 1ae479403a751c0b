#pragma once

// References to a module's tensors. They take turns at the module, and their owner remembers where
// each came from, so that a checkpoint can find the names and the buffers.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/train/modules/module_weights.h>

namespace tensorcall::detail {

struct TensorOrigin {
  /// The module, or all the stages of the pipeline, that the tensor was listed for.
  std::shared_ptr<const std::vector<ModuleLink>> model;
  /// The place of its own module among them, and its name there.
  size_t place;
  std::string name;
};

/// On the owner. Empty unless the reference came from a RemoteModule or a Pipeline.
std::optional<TensorOrigin> origin_of(const RRef<at::Tensor>& tensor);

/// On the host of `model[place]`, which is `module`, and in its turn.
NamedTensorRefs make_tensor_refs(const torch::nn::Module& module, std::vector<ModuleLink> model,
                                 uint64_t place, ModuleTensors which, bool recurse);

}  // namespace tensorcall::detail
