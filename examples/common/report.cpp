#include "common/report.h"

#include "common/console.h"
#include "common/text.h"

namespace examples {

std::string verdict(bool reached, const std::string& target) {
  return (reached ? "reaches" : "misses") + (" the target of " + target);
}

std::string percent_verdict(bool reached, double target) {
  return verdict(reached, fixed(target, 0) + "%");
}

void report_traffic(const CommonFlags& flags, const std::string& name,
                    const tensorcall::Agent& worker) {
  if (!flags.traffic) {
    return;
  }
  const auto traffic = worker.stats().traffic;
  Console().print(name + " sent " + counted(traffic.link_messages, "message") +
                  " over control links and " + grouped(traffic.pipe_messages) +
                  " through TensorPipe");
}

}  // namespace examples
