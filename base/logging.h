#pragma once

#include <cstdint>
#include <functional>
#include <string>

// The log is the process's: all of its agents share one level and one sink.

namespace tensorcall {

enum class LogLevel : uint8_t {
  /// Also links and pipes as they open.
  Debug,
  /// Also a worker's start and stop, and its peers' coming and going.
  Info,
  /// What went wrong where no caller can be told. The default.
  Warning,
  Off,
};

struct LogRecord {
  LogLevel level;
  std::string worker;
  /// One line, with control characters escaped.
  std::string text;
};

using LogSink = std::function<void(const LogRecord&)>;

/// Drops what is below `level` from now on.
void set_log_level(LogLevel level);

/// Sends the log to `sink`, or if that is empty to standard error again. The sink is called on a
/// thread of its own, one record at a time, and may block or throw.
///
/// The sink that is replaced first gets what was logged so far. Once this returns it is not called
/// any more, unless it is itself the caller.
void set_log_sink(LogSink sink);

}  // namespace tensorcall
