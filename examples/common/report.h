// What an example says at its end.
#pragma once

#include <string>

#include <tensorcall/rpc/rpc.h>

#include "common/command_line.h"

namespace examples {

/// `verdict(true, "475")` is "reaches the target of 475".
std::string verdict(bool reached, const std::string& target);

/// `percent_verdict(false, 90)` is "misses the target of 90%".
std::string percent_verdict(bool reached, double target);

/// With --traffic, prints how many messages `worker` has sent over control links and through
/// TensorPipe.
void report_traffic(const CommonFlags& flags, const std::string& name,
                    const tensorcall::Agent& worker);

}  // namespace examples
