#pragma once

#include <string>

#include <tensorcall/base/logging.h>

// Any thread may log: none of these runs the user's sink.

namespace tensorcall::detail {

/// A warning reports what went wrong where no caller can be told.
void log_warning(const std::string& worker, const std::string& text);
void log_info(const std::string& worker, const std::string& text);
void log_debug(const std::string& worker, const std::string& text);

/// Gives the sink a moment to take what has been logged so far.
void flush_log();

}  // namespace tensorcall::detail
