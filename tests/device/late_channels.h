#pragma once

#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorcall::test {

/// TensorPipe channels for the late device, under the names of CUDA's. Like those, they call back
/// as soon as a copy is queued. The best, "cuda_xth", throws when it is asked about a peer's
/// device, as the real cuda_ipc does if NVML cannot see that.
const detail::DeviceChannels& late_channels();

}  // namespace tensorcall::test
