#pragma once

#include <string>

namespace tensorcall::detail {

/// A string literal that both JSON and Prometheus take. Control characters, and bytes that are not
/// UTF-8, show in it as `printable` would show them.
std::string quote(const std::string& text);

}  // namespace tensorcall::detail
