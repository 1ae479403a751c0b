#pragma once

#include <tensorcall/agent/runtime/scope.h>
#include <tensorcall/agent/runtime/thread_state.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// The first bytes of a request. The caller fills them in last, just before it sends.
struct RequestTerms {
  /// In microseconds, or 0 for none.
  uint64_t timeout = 0;
  /// When it runs out, as `ticks_of` gives it on the caller.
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
