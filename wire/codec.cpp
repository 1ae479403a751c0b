#include <c10/util/Type.h>

#include <tensorcall/wire/codec.h>

namespace tensorcall::detail {

std::string join(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) {
    text += text.empty() ? "" : ", ";
    text += part;
  }
  return text;
}

std::string compose_name(std::string_view name, const std::vector<std::string>& parts) {
  return std::string(name) + (parts.empty() ? "" : "<" + join(parts) + ">");
}

std::string pointee_name(const std::type_info& pointer) {
  std::string name = c10::demangle(pointer.name());
  name.resize(name.find_last_of('*'));
  // Demanglers differ on the space in "> >".
  for (size_t at = name.find("> >"); at != std::string::npos; at = name.find("> >", at)) {
    name.erase(at + 1, 1);
  }
  return name;
}

}  // namespace tensorcall::detail
