#pragma once

#include <tensorcall/agent/scope.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// Starts a request's body with the part of the caller's scope that travels, and the writer's
/// device map.
void write_scope(Writer& out, const CallScope& scope, Duration timeout);
/// Replaces the timeout that `write_scope` wrote.
void rewrite_timeout(Writer& out, Duration timeout);
/// Also gives the reader its device map. The timeout counts from `now`.
CallScope read_scope(Reader& in, Clock::time_point now);

}  // namespace tensorcall::detail
