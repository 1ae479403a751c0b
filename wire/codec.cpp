#include <tensorcall/base/text.h>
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

std::string compose_name(std::string_view name, std::vector<std::string> parts,
                         const std::vector<std::string>& labels) {
  for (size_t i = 0; i < labels.size(); ++i) {
    parts[i].insert(0, labels[i] + ": ");
  }
  return std::string(name) + (parts.empty() ? "" : "<" + join(parts) + ">");
}

std::string last_identifier_in(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(")}]") + 1);
  return std::string(text.substr(text.find_last_of(".:") + 1));
}

std::string pointee_name(const std::type_info& pointer) {
  std::string name = demangled_name(pointer);
  name.resize(name.find_last_of('*'));
  return name;
}

}  // namespace tensorcall::detail
