#include <sstream>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/agent/telemetry/local_workers.h>
#include <tensorcall/base/datagram.h>

namespace tensorcall::detail {
namespace {

std::string local_status_prefix() {
  return "tensorcall/" + std::to_string(user_id()) + "/";
}

}  // namespace

std::string local_status_name(const std::string& job, const std::string& place, Rank id) {
  return local_status_prefix() + job_label(job) + " " + job_label(place) + " " +
         std::to_string(id) + " " + std::to_string(process_id());
}

std::vector<LocalWorker> find_local_workers() {
  const std::string prefix = local_status_prefix();
  std::vector<LocalWorker> workers;
  for (const std::string& name : local_socket_names(prefix)) {
    std::istringstream in(name.substr(prefix.size()));
    in.imbue(std::locale::classic());
    if (LocalWorker worker{name}; in >> worker.job >> worker.place >> worker.id >> worker.process) {
      workers.push_back(std::move(worker));
    }
  }
  return workers;
}

}  // namespace tensorcall::detail
