// Stands in for the folder tensorpipe/ in a build without it.

#include <tensorcall/base/error.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::detail {

std::optional<std::string> tensorpipe_obstacle() {
  return "its tensorcall was built without it";
}

std::unique_ptr<Transport> make_tensorpipe_transport(
    const GroupConfig& /*group*/, const TransportConfig& /*config*/, const std::string& /*job*/,
    Rank /*self*/, WorkerSockets /*sockets*/) {  // NOLINT(performance-unnecessary-value-param)
  throw UsageError("this tensorcall was built without TensorPipe");
}

}  // namespace tensorcall::detail
