#pragma once

#include <tensorcall/agent/runtime/scope.h>
#include <tensorcall/agent/runtime/thread_state.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

// What a Client and a Server say to each other, apart from the user's values.
namespace tensorcall::detail {

enum class ReplyKind : uint8_t { Value, Failure };

/// Why a caller has given a call up. The early kinds may overtake their request.
enum class CancelKind : uint8_t { Cancel, Expire, CancelEarly, ExpireEarly };

/// Returns a reading of the steady clock as it travels. Differences between hosts may wrap around.
inline uint64_t ticks_of(Clock::time_point time) {
  return static_cast<uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

/// The first bytes of a request. The caller fills them in last, just before it sends.
struct RequestTerms {
  /// The timeout is in microseconds, and 0 means none.
  uint64_t timeout = 0;
  /// This is when it runs out, as `ticks_of` gives it on the caller.
  uint64_t deadline = 0;
  /// A handler is blocked until the reply comes.
  bool blocks_a_handler = false;
  /// The last blob is the flag of a BorrowedMemory.
  bool borrows = false;
};

/// Starts a request's body with room for its terms, the part of the caller's scope that travels,
/// its modes and the writer's device map.
void write_scope(Writer& out, const CallScope& scope, const Modes& modes);
void fill_in_terms(Writer& out, const RequestTerms& terms);

/// These three read that in order. `read_scope` also gives the reader its device map.
RequestTerms read_terms(Reader& in);
Modes read_modes(Reader& in);
CallScope read_scope(Reader& in);

}  // namespace tensorcall::detail
