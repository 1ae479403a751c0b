#include <tensorcall/agent/typed/function.h>
#include <tensorcall/base/text.h>

namespace tensorcall::detail {
namespace {

// The place after the last `mark` that is in no brackets, or 0.
size_t after_last_outer(char mark, std::string_view text) {
  size_t place = 0;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    place = depth == 0 && text[i] == mark ? i + 1 : place;
    depth += static_cast<int>(text[i] == '<' || text[i] == '(') -
             static_cast<int>(text[i] == '>' || text[i] == ')');
  }
  return place;
}

// Where the last pair of parentheses opens.
size_t last_parentheses(std::string_view text) {
  size_t place = text.rfind(')');
  for (int depth = 1; depth > 0 && place > 0;) {
    --place;
    depth += static_cast<int>(text[place] == ')') - static_cast<int>(text[place] == '(');
  }
  return place;
}

}  // namespace

FunctionInfo::FunctionInfo(std::string function_name, std::string function_signature)
    : name(std::move(function_name)),
      signature(std::move(function_signature)),
      id(stable_hash(name)),
      signature_hash(stable_hash(signature)) {}

// The demangler gives "Tag<&app::f>", "Tag<&(app::T::f(int) const)>" or "Tag<&(long f<long>())>".
std::string qualified_name(const std::type_info& tag) {
  std::string name = demangled_name(tag);
  const size_t start = name.find("<&");
  if (start == std::string::npos) {
    return name;  // Mangled in a way that is newer than the demangler, and still unique.
  }
  name = name.substr(start + 2, name.find_last_not_of(' ', name.size() - 2) - start - 1);
  replace_all(name, "(anonymous namespace)::", "");
  replace_all(name, "[abi:cxx11]", "");
  if (name.starts_with('(')) {
    name = name.substr(1, name.size() - 2);
    name.resize(last_parentheses(name));
    name.erase(0, after_last_outer(' ', name));
  }
  return name;
}

std::string member_name(const std::type_info& tag) {
  const std::string name = qualified_name(tag);
  return name.substr(after_last_outer(':', name));
}

std::string format_signature(const std::vector<std::string>& parameters,
                             const std::string& result) {
  return "(" + join(parameters) + ") -> " + result;
}

}  // namespace tensorcall::detail
