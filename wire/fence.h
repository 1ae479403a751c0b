#pragma once

#include <memory>
#include <vector>

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <tensorcall/wire/devices.h>

namespace at {
class Tensor;
}

namespace tensorcall::detail {

/// A fence records how far the work on some streams had been queued at one moment. Wherever a
/// device's tensors pass from one thread or stream to another, the producer makes a fence and each
/// consumer waits on it. It is empty, and free, where there is no device.
///
/// A fence never changes, so any thread may use it. Only `passed` reports an error of the device.
/// Such errors are sticky, so the next user of the device meets them in any case.
class Fence {
 public:
  Fence() = default;
  /// Records this thread's current stream on each of the devices, and on each storage's device.
  explicit Fence(c10::ArrayRef<c10::Device> devices,
                 c10::ArrayRef<c10::Storage> storages = {}) noexcept;

  /// Returns a fence on all devices in use, for a value whose tensors cannot be seen.
  static Fence everywhere() {
    const auto devices = devices_in_use();
    return devices.empty() ? Fence() : Fence(devices);
  }
  static Fence after(const at::Tensor& tensor);

  explicit operator bool() const { return state_ != nullptr; }
  std::vector<c10::Device> devices() const;

  /// Makes this thread's current streams wait, and not the thread. It also keeps the allocator from
  /// reusing the storages before those streams are done with them.
  void wait() const noexcept {
    if (state_) {
      hold_back_current_streams();
    }
  }
  /// Returns whether the devices have done all the work that came before the fence.
  bool passed() const;

 private:
  struct State;
  void hold_back_current_streams() const noexcept;

  std::shared_ptr<const State> state_;
};

/// Adds those of a tensor's storages that are on an accelerator. A sparse one has several.
void add_device_storages(const at::Tensor& tensor, std::vector<c10::Storage>& storages);

c10::Stream current_stream(c10::Device device);
/// Returns a stream for transfers on each device, so that they overlap with their callers' work.
std::vector<c10::Stream> side_streams(c10::ArrayRef<c10::Device> devices);
/// Puts this thread back on the default streams, which then wait for those that it leaves.
void return_to_default_streams() noexcept;

}  // namespace tensorcall::detail
