#include <bit>

#include <tensorcall/transport/path.h>

namespace tensorcall {

std::string to_string(LinkKind link) {
  switch (link) {
    case LinkKind::None:
      return "none";
    case LinkKind::Local:
      return "local";
    case LinkKind::Ring:
      return "ring";
    case LinkKind::Socket:
      return "socket";
    case LinkKind::ProcessGroup:
      return "process_group";
  }
  return "unknown";
}

std::string to_string(TensorChannel channel) {
  switch (channel) {
    case TensorChannel::Basic:
      return "basic";
    case TensorChannel::Cma:
      return "cma";
    case TensorChannel::DirectRead:
      return "direct_read";
    case TensorChannel::ProcessGroup:
      return "process_group";
    case TensorChannel::CudaXth:
      return "cuda_xth";
    case TensorChannel::CudaIpc:
      return "cuda_ipc";
    case TensorChannel::CudaGdr:
      return "cuda_gdr";
    case TensorChannel::CudaBasic:
      return "cuda_basic";
    case TensorChannel::PinnedHost:
      return "pinned_host";
  }
  return "unknown";
}

std::vector<TensorChannel> detail::ChannelSet::list() const {
  std::vector<TensorChannel> channels;
  for (uint32_t bits = bits_.load(std::memory_order_relaxed); bits != 0; bits &= bits - 1) {
    channels.push_back(static_cast<TensorChannel>(std::countr_zero(bits)));
  }
  return channels;
}

}  // namespace tensorcall
