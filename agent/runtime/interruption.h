#pragma once

namespace tensorcall::detail {

/// Looks for a reason to give a wait up, such as Ctrl-C, and throws a CancelledError if it has one.
using InterruptionCheck = void (*)();

/// Makes this thread call `check` about 20 times a second while it sleeps in a wait, with none of
/// the library's locks held. Returns the check that the thread had. Null is none.
InterruptionCheck exchange_interruption_check(InterruptionCheck check);

}  // namespace tensorcall::detail
