#include <string>

#include <tensorcall/base/error.h>
#include <tensorcall/train/modules/placement.h>
#include <tensorcall/wire/devices.h>

namespace tensorcall {

using detail::parse_device;

Placement::Placement(Target target, const char* its_device)
    : Placement(std::move(target), parse_device(its_device)) {}

Placement Placement::parse(std::string_view text) {
  const size_t slash = text.find('/');
  const std::string_view name = text.substr(0, slash);
  if (name.empty()) {
    throw UsageError("the placement \"" + std::string(text) +
                     R"(" names no worker; write "worker" or "worker/device")");
  }
  return {name, slash == std::string_view::npos
                    ? c10::kCPU
                    : parse_device(std::string(text.substr(slash + 1)))};
}

}  // namespace tensorcall
