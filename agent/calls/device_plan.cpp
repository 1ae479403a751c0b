#include <algorithm>
#include <iterator>

#include <tensorcall/agent/calls/device_plan.h>
#include <tensorcall/base/error.h>
#include <tensorcall/wire/devices.h>

namespace tensorcall::detail {

DevicePlan::DevicePlan(const std::vector<c10::Device>& listed,
                       const std::vector<PeerDeviceMap>& maps) {
  std::ranges::transform(listed, std::back_inserter(listed_), &with_index);
  std::ranges::for_each(listed_, &use_device);
  for (const auto& [peer, map] : maps) {
    auto entry = std::ranges::find_if(maps_, [&peer = peer](const PeerDeviceMap& other) {
      return peer.name ? other.peer.name == peer.name
                       : !other.peer.name && other.peer.rank == peer.rank;
    });
    if (entry == maps_.end()) {
      entry = maps_.insert(entry, {peer, {}});
    }
    try {
      for (const DevicePair& pair : map) {
        add_pair(*entry, pair);
      }
    } catch (const UsageError& error) {
      throw UsageError(describe_map_for(peer) + " is wrong: " + error.what());
    }
  }
}

void DevicePlan::add_pair(PeerDeviceMap& entry, const DevicePair& pair) const {
  for (const DevicePair& other : entry.map) {
    if (other == pair) {
      return;
    }
    if (other.from == pair.from || other.to == pair.to) {
      throw UsageError(c10::str("it takes ", other.from, " to ", other.to, " and ", pair.from,
                                " to ", pair.to, ", and must be one-to-one"));
    }
  }
  if (!pair.to.is_cpu() && !is_accelerator(pair.to)) {
    throw UsageError(pair.to.str() + " is not an accelerator");
  }
  use(pair.from);
  entry.map.push_back(pair);
}

const DeviceMap* DevicePlan::map_for(const WorkerInfo& peer) const {
  const DeviceMap* for_rank = nullptr;
  for (const auto& [target, map] : maps_) {
    if (target.name == peer.name) {
      return &map;
    }
    if (!target.name && target.rank == peer.rank) {
      for_rank = &map;
    }
  }
  return for_rank;
}

void DevicePlan::use(c10::Device device) const {
  if (!device.is_cpu() && !listed_.empty() &&
      std::ranges::count(listed_, with_index(device)) == 0) {
    throw UsageError("this worker cannot use the device " + device.str() +
                     ": it is not in options.devices");
  }
  use_device(device);
}

std::string describe_map_for(const Target& peer) {
  return "the device map for " +
         peer.name.value_or("rank " + std::to_string(peer.rank.value_or(0)));
}

DeviceMap inverse_of(const DeviceMap& map) {
  DeviceMap inverse;
  inverse.reserve(map.size());
  for (const auto& [from, to] : map) {
    inverse.emplace_back(to, from);
  }
  return inverse;
}

}  // namespace tensorcall::detail
