#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <tensorcall/transport/collectives/plugin.h>
#include <tensorcall/wire/error.h>

void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                           c10::intrusive_ptr<c10d::Backend>& group) {
  if (c10::cuda::device_count() == 0) {
    throw tensorcall::UsageError("NCCL needs a CUDA device, and this process sees none");
  }
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = request.timeout;
  group = c10::make_intrusive<c10d::ProcessGroupNCCL>(request.store, request.rank,
                                                      request.world_size, options);
  group->setBoundDeviceId(at::Device(at::kCUDA, c10::cuda::current_device()));
}
