#include <bit>

#include <tensorcall/transport/path.h>

namespace tensorcall {
namespace {

/// A peer of a later version may report a value that has no name here.
template <class Enum>
std::string name_among(std::initializer_list<const char*> names, Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

std::string to_string(LinkKind link) {
  return name_among({"none", "local", "ring", "socket", "process_group"}, link);
}

std::string to_string(TensorChannel channel) {
  return name_among({"basic", "cma", "direct_read", "process_group", "cuda_xth", "cuda_ipc",
                     "cuda_gdr", "cuda_basic", "pinned_host"},
                    channel);
}

std::vector<TensorChannel> detail::ChannelSet::list() const {
  std::vector<TensorChannel> channels;
  for (uint32_t bits = bits_.load(std::memory_order_relaxed); bits != 0; bits &= bits - 1) {
    channels.push_back(static_cast<TensorChannel>(std::countr_zero(bits)));
  }
  return channels;
}

}  // namespace tensorcall
