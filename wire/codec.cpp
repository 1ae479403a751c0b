#include <c10/util/Type.h>

#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/text.h>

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

std::string demangled_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  replace_all(name, "> >", ">>");
  return name;
}

std::string pointee_name(const std::type_info& pointer) {
  std::string name = demangled_name(pointer);
  name.resize(name.find_last_of('*'));
  return name;
}

}  // namespace tensorcall::detail
