#include <locale>
#include <sstream>

#include <tensorcall/base/error.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

Deadline deadline_after(Duration timeout) {
  return deadline_after(timeout, Clock::now());
}

Deadline deadline_after(Duration timeout, Clock::time_point now) {
  if (timeout < Duration::zero()) {
    throw UsageError("a timeout cannot be negative (" + to_text(timeout) + "); 0 means unlimited");
  }
  // Anything longer could overflow the clock.
  constexpr std::chrono::years kLongest{100};
  return timeout == Duration::zero() || timeout > kLongest ? kNoDeadline : now + timeout;
}

std::string to_text(Duration duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(4);
  if (std::chrono::abs(duration) < std::chrono::seconds(1)) {
    text << seconds * 1000 << " ms";
  } else {
    text << seconds << " s";
  }
  return text.str();
}

}  // namespace tensorcall::detail
