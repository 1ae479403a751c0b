#include <tensorcall/wire/device_map.h>
#include <tensorcall/wire/devices.h>

namespace tensorcall {

DevicePair::DevicePair(c10::Device on_caller, c10::Device on_callee)
    : from(detail::with_index(on_caller)), to(detail::with_index(on_callee)) {}

DevicePair::DevicePair(const std::string& on_caller, const std::string& on_callee)
    : DevicePair(detail::parse_device(on_caller), detail::parse_device(on_callee)) {}

DevicePair::DevicePair(int gpu_on_caller, int gpu_on_callee)
    : DevicePair("cuda:" + std::to_string(gpu_on_caller), "cuda:" + std::to_string(gpu_on_callee)) {
}

}  // namespace tensorcall
