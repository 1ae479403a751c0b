#include "common/devices.h"

#include <stdexcept>

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "common/text.h"

namespace examples {
namespace {

c10::Device parse_accelerator(const std::string& text) {
  const std::string complaint =
      "--device must be cpu or an accelerator, as in cuda or cuda:1, not \"" + text + "\"";
  try {
    const c10::Device device(text);
    // libtorch wraps a large index around.
    if (device.str() == text && at::accelerator::isAccelerator(device.type())) {
      return device;
    }
  } catch (const c10::Error&) {
    throw std::invalid_argument(complaint);
  }
  throw std::invalid_argument(complaint);
}

}  // namespace

Devices::Devices(const std::string& text) {
  if (text == "cpu") {
    return;
  }
  chosen_ = parse_accelerator(text);
  const std::string kind = c10::Device(chosen_.type()).str();
  if (!c10::impl::hasDeviceGuardImpl(chosen_.type())) {
    throw std::invalid_argument("--device is " + text + ", but this libtorch was built without " +
                                kind);
  }
  count_ = int{c10::impl::getDeviceGuardImpl(chosen_.type())->deviceCount()};
  if (count_ == 0 || chosen_.index() >= count_) {
    throw std::invalid_argument("--device is " + text + ", but this host has " +
                                counted(count_, kind + " device"));
  }
}

c10::Device Devices::of(int rank) const {
  if (chosen_.is_cpu() || chosen_.has_index()) {
    return chosen_;
  }
  return {chosen_.type(), static_cast<c10::DeviceIndex>(rank % count_)};
}

tensorcall::DeviceMap Devices::map(int caller, int callee) const {
  if (chosen_.is_cpu()) {
    return {};
  }
  return {{of(caller), of(callee)}};
}

}  // namespace examples
