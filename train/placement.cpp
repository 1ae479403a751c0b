#include <string>

#include <tensorcall/train/placement.h>
#include <tensorcall/wire/error.h>

namespace tensorcall {
namespace {

c10::Device parse_device(const std::string& text) {
  try {
    return {text};
  } catch (const c10::Error&) {
    throw UsageError("\"" + text + R"(" is not a device, such as "cpu" or "cuda:0")");
  }
}

}  // namespace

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
