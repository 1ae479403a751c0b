#include <tensorcall/agent/function.h>
#include <tensorcall/wire/hash.h>

namespace tensorcall::detail {
namespace {

void replace_all(std::string& text, std::string_view old_part, std::string_view new_part) {
  for (size_t at = text.find(old_part); at != std::string::npos;
       at = text.find(old_part, at + new_part.size())) {
    text.replace(at, old_part.size(), new_part);
  }
}

}  // namespace

FunctionInfo::FunctionInfo(std::string function_name, std::string function_signature)
    : name(std::move(function_name)),
      signature(std::move(function_signature)),
      id(stable_hash(name)),
      signature_hash(stable_hash(signature)) {}

// GCC gives "... [with auto F = app::f]", and Clang "... [F = &app::f]".
std::string parse_qualified_name(std::string_view pretty) {
  constexpr std::string_view kMarker = "F = ";
  pretty.remove_prefix(pretty.find(kMarker) + kMarker.size());
  pretty.remove_suffix(1);
  if (pretty.starts_with('&')) {
    pretty.remove_prefix(1);
  }
  std::string name(pretty);
  replace_all(name, "{anonymous}::", "");
  replace_all(name, "<unnamed>::", "");
  replace_all(name, "(anonymous namespace)::", "");
  return name;
}

std::string parse_member_name(std::string_view pretty) {
  const std::string name = parse_qualified_name(pretty);
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i < name.size(); ++i) {
    depth += static_cast<int>(name[i] == '<') - static_cast<int>(name[i] == '>');
    if (depth == 0 && name[i] == ':') {
      start = i + 1;
    }
  }
  return name.substr(start);
}

std::string format_signature(const std::vector<std::string>& parameters,
                             const std::string& result) {
  return "(" + join(parameters) + ") -> " + result;
}

}  // namespace tensorcall::detail
