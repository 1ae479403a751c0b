

#include <tensorcall/rpc/settings.h>

#include "support/checks.h"
#include "support/variable.h"

namespace tensorcall::test {

TEST_CASE("The heartbeat timeout is the option's, or the variable's, or 10 s", "[FAULT-7]") {
  using std::chrono::milliseconds;
  const auto timeout_with = [](const char* variable, const Options& options) {
    const Variable timeout("TENSORCALL_HEARTBEAT_TIMEOUT", variable);
    return detail::resolve_transport(options).heartbeat_timeout;
  };
  CHECK(timeout_with("", {}) == milliseconds(10'000));
  CHECK(timeout_with("0.5", {}) == milliseconds(500));
  CHECK(timeout_with("0.5", {.heartbeat_timeout = milliseconds(200)}) == milliseconds(200));
  CHECK_THROWS_AS(timeout_with("10s", {}), UsageError);
}

}  // namespace tensorcall::test
