#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <tensorcall/agent/telemetry/local_workers.h>
#include <tensorcall/agent/telemetry/status_protocol.h>

namespace tensorcall::detail {

/// One worker's status, asked for at one place.
struct Inquiry {
  enum class Outcome : uint8_t { Answered, Silent, Absent, Refused, Failed };

  std::variant<Endpoint, LocalWorker> place;
  Outcome outcome = Outcome::Silent;
  /// Unless it was answered, why not, as in "does not answer".
  std::string reason = {};
  std::optional<StatusReport> report = {};
};

/// Makes the inquiries, hundreds at a time, and gives each `timeout`.
void make_inquiries(std::vector<Inquiry>& inquiries, const std::string& token, Duration timeout);

}  // namespace tensorcall::detail
