#include <atomic>
#include <cstdlib>

#include <c10/cuda/CUDAStream.h>
#include <tensorpipe/tensorpipe.h>
#include <tensorpipe/tensorpipe_cuda.h>

#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorcall::detail {
namespace {

std::shared_ptr<tensorpipe::channel::Context> create_cuda_ipc() {
#if TENSORPIPE_HAS_CUDA_IPC_CHANNEL
  return tensorpipe::channel::cuda_ipc::create();
#else
  return nullptr;
#endif
}

std::shared_ptr<tensorpipe::channel::Context> create_cuda_gdr() {
#if TENSORPIPE_HAS_CUDA_GDR_CHANNEL
  return tensorpipe::channel::cuda_gdr::create();
#else
  return nullptr;
#endif
}

std::shared_ptr<tensorpipe::channel::Context> create_cuda_basic() {
  return tensorpipe::channel::cuda_basic::create(tensorpipe::channel::basic::create());
}

constinit std::atomic<bool> process_is_exiting = false;

/// A channel's destructor throws if the CUDA runtime has ended. That registers its exit handler as
/// it starts, so the one registered here runs earlier, and from then on channels are left
/// undestroyed.
template <auto Create>
std::shared_ptr<tensorpipe::channel::Context> create_safe_at_exit() {
  auto channel = Create();
  [[maybe_unused]] static const int registered = std::atexit([] { process_is_exiting = true; });
  if (!channel) {
    return nullptr;
  }
  auto* const holder = new std::shared_ptr(std::move(channel));
  return {holder->get(), [holder](tensorpipe::channel::Context*) {
            if (!process_is_exiting) {
              delete holder;
            }
          }};
}

tensorpipe::Buffer cuda_buffer(void* data, c10::Stream stream) {
  return tensorpipe::CudaBuffer{data, c10::cuda::CUDAStream(stream).stream()};
}

}  // namespace

const DeviceChannels& cuda_channels() {
  using enum DeviceChannels::Use;
  static const auto& channels = *new DeviceChannels{
      c10::kCUDA,
      tensorpipe::kCudaDeviceType,
      {{TensorChannel::CudaXth, OnOneHost,
        &create_safe_at_exit<&tensorpipe::channel::cuda_xth::create>},
       {TensorChannel::CudaIpc, OnOneHost, &create_safe_at_exit<&create_cuda_ipc>,
        /*serves_one_peer_per_process=*/true},
       {TensorChannel::CudaGdr, OnRequest, &create_safe_at_exit<&create_cuda_gdr>},
       {TensorChannel::CudaBasic, Anywhere, &create_safe_at_exit<&create_cuda_basic>}},
      &cuda_buffer};
  return channels;
}

}  // namespace tensorcall::detail
