#pragma once

#include <string>

namespace tensorcall::detail {

/// Writes one line to standard error, for what went wrong where no caller can be told.
void log_warning(const std::string& worker, const std::string& text);

}  // namespace tensorcall::detail
