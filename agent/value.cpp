#include <tensorcall/agent/value.h>

namespace tensorcall::detail {

Fence fence_on_devices(const Value& value) noexcept {
  if (!value.object) {
    return {};
  }
  if (value.type->encode != nullptr) {
    try {
      std::vector<c10::Storage> storages;
      Writer search;
      search.only_collect(storages);
      value.type->encode(search, value.object.get());
      return Fence({}, storages);
    } catch (...) {  // NOLINT(bugprone-empty-catch): it cannot be seen into, then.
    }
  }
  return Fence::everywhere();
}

}  // namespace tensorcall::detail
