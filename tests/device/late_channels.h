#pragma once

#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorcall::test {

/// TensorPipe channels for the late device, with the manners of CUDA's. The one that goes by the
/// name of cuda_ipc throws when it is asked about a peer's device, as that does if NVML cannot see
/// it. The one that goes by cuda_basic calls back as soon as its copy is queued.
const detail::DeviceChannels& late_channels();

}  // namespace tensorcall::test
