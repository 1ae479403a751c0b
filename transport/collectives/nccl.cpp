#include <c10/cuda/CUDAFunctions.h>

#include <tensorcall/transport/collectives/plugin.h>
#include <tensorcall/wire/error.h>

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else  // As in libtorch 2.16.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                           c10::intrusive_ptr<c10d::Backend>& group) {
  if (c10::cuda::device_count() == 0) {
    throw tensorcall::UsageError("NCCL needs a CUDA device, and this process sees none");
  }
  const auto options = NcclGroup::Options::create();
  options->timeout = request.timeout;
  group = c10::make_intrusive<NcclGroup>(request.store, request.rank, request.world_size, options);
  group->setBoundDeviceId(at::Device(at::kCUDA, c10::cuda::current_device()));
}
