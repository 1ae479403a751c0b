#include <atomic>

#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorcall::detail {
namespace {

constinit std::atomic<const DeviceChannels*> chosen_device_channels = nullptr;

}  // namespace

std::vector<const DeviceChannels::Kind*> DeviceChannelChoice::list() const {
  std::vector<const DeviceChannels::Kind*> chosen;
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    if (kinds[kind]) {
      chosen.push_back(&channels->kinds.at(kind));
    }
  }
  return chosen;
}

const DeviceChannels* device_channels() {
  const DeviceChannels* chosen = chosen_device_channels;
#if TENSORCALL_WITH_CUDA
  if (chosen == nullptr) {
    return &cuda_channels();
  }
#endif
  return chosen;
}

void set_device_channels(const DeviceChannels& channels) {
  chosen_device_channels = &channels;
}

}  // namespace tensorcall::detail
