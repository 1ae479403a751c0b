#pragma once

#include <vector>

#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/wire/devices.h>

namespace tensorcall {

/// A worker's device map for its calls to one peer.
struct PeerDeviceMap {
  Target peer;
  DeviceMap map;
};

namespace detail {

/// The devices that a worker may use, and where its calls send their tensors. It never changes.
class DevicePlan {
 public:
  DevicePlan() = default;
  /// An empty list allows every device. Starts those that are named for this worker, and throws a
  /// UsageError if it lacks one or a map is not one-to-one.
  DevicePlan(const std::vector<c10::Device>& listed, const std::vector<PeerDeviceMap>& maps);

  /// Returns one map for each name or rank that has any.
  const std::vector<PeerDeviceMap>& maps() const { return maps_; }
  /// Returns the map for the peer's name, or else the one for its rank, or else null.
  const DeviceMap* map_for(const WorkerInfo& peer) const;
  /// Starts the device. Throws a UsageError if it is absent or not listed.
  void use(c10::Device device) const;

 private:
  void add_pair(PeerDeviceMap& entry, const DevicePair& pair) const;

  std::vector<c10::Device> listed_;
  std::vector<PeerDeviceMap> maps_;
};

/// "the device map for worker1"
std::string describe_map_for(const Target& peer);
DeviceMap inverse_of(const DeviceMap& map);

}  // namespace detail
}  // namespace tensorcall
