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

tensorpipe::Buffer cuda_buffer(void* data, c10::Stream stream) {
  return tensorpipe::CudaBuffer{data, c10::cuda::CUDAStream(stream).stream()};
}

}  // namespace

const DeviceChannels& cuda_channels() {
  using enum DeviceChannels::Use;
  static const auto& channels = *new DeviceChannels{
      c10::kCUDA,
      tensorpipe::kCudaDeviceType,
      {{TensorChannel::CudaXth, OnOneHost, &tensorpipe::channel::cuda_xth::create},
       {TensorChannel::CudaIpc, OnOneHost, &create_cuda_ipc},
       {TensorChannel::CudaGdr, OnRequest, &create_cuda_gdr},
       {TensorChannel::CudaBasic, Anywhere, &create_cuda_basic}},
      &cuda_buffer};
  return channels;
}

}  // namespace tensorcall::detail
