#include <algorithm>
#include <locale>
#include <optional>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/base/text.h>
#include <tensorcall/transport/rendezvous/store_location.h>

namespace tensorcall::detail {
namespace {

StoreLocation tcp_location(std::string host, const std::string& port, const std::string& source) {
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  const auto number = parse_port(port);
  if (host.empty() || !number) {
    throw UsageError(printable(source) + " needs a host, and a port from 1 to 65535");
  }
  // torchrun serves the store that its own variables point at, and no other.
  return {.host = std::move(host),
          .port = *number,
          .hosted_by_launcher = env_flag("TORCHELASTIC_USE_AGENT_STORE").value_or(false) &&
                                env_string("MASTER_PORT") == port};
}

/// "gpu[07-09,12]-ib,login" gives "gpu07-ib".
std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] == '[') {
      host += list.substr(i + 1, list.find_first_of(",-]", i) - i - 1);
      i = std::min(list.find(']', i), list.size());
    } else {
      host += list[i];
    }
  }
  return host;
}

/// Slurm names no meeting place, but every task of a step can work out the same one.
std::optional<StoreLocation> slurm_location() {
  const auto nodes = env_string("SLURM_STEP_NODELIST");
  if (!nodes) {
    return std::nullopt;
  }
  const std::string step =
      env_string("SLURM_JOB_ID").value_or("") + "." + env_string("SLURM_STEP_ID").value_or("");
  // Below the ports that Linux hands out by itself.
  const std::string port =
      env_string("MASTER_PORT").value_or(std::to_string(20000 + stable_hash(step) % 10000));
  return tcp_location(env_int("SLURM_STEP_NUM_NODES") == 1 ? "127.0.0.1" : first_slurm_host(*nodes),
                      port, "SLURM_STEP_NODELIST=" + *nodes + " with port '" + port + "'");
}

/// On one host, Open MPI gives a job a private folder, and removes it afterwards.
std::optional<StoreLocation> mpirun_location() {
  const auto size = env_int("OMPI_COMM_WORLD_SIZE");
  const auto folder = env_string("PMIX_SERVER_TMPDIR");
  if (!size || size != env_int("OMPI_COMM_WORLD_LOCAL_SIZE") || !folder) {
    return std::nullopt;
  }
  const uint64_t job = stable_hash(env_string("PMIX_NAMESPACE").value_or(""));
  return StoreLocation{.path = *folder + "/tensorcall-" + std::to_string(job)};
}

StoreLocation location_from_environment() {
  const auto host = env_string("MASTER_ADDR");
  const auto port = env_string("MASTER_PORT");
  if (host && port) {
    return tcp_location(*host, *port, "MASTER_ADDR='" + *host + "' MASTER_PORT='" + *port + "'");
  }
  if (!host) {
    if (auto location = env_string("OMPI_COMM_WORLD_SIZE") ? mpirun_location() : slurm_location()) {
      return *location;
    }
  }
  throw UsageError(std::string(host ? "MASTER_PORT" : "MASTER_ADDR") +
                   " is not set; set it, or give options.init_method");
}

/// "/f:/dir/name" is how a URL spells a path with a drive letter.
std::string path_of_url(const std::string& path) {
  const bool has_drive = path.size() > 3 && std::isalpha(path[1], std::locale::classic()) &&
                         path[2] == ':' && (path[3] == '/' || path[3] == '\\');
  return has_drive ? path.substr(1) : path;
}

}  // namespace

StoreLocation StoreLocation::parse(const std::string& init_method) {
  constexpr std::string_view kSeparator = "://";
  const std::string url = trimmed(init_method);
  const size_t end = url.find(kSeparator);
  std::string scheme = end == std::string::npos ? "" : url.substr(0, end);
  std::use_facet<std::ctype<char>>(std::locale::classic())
      .tolower(scheme.data(), scheme.data() + scheme.size());
  const std::string rest = scheme.empty() ? "" : url.substr(end + kSeparator.size());
  if (scheme == "env" && rest.empty()) {
    return location_from_environment();
  }
  // "store://" is a TCPStore that the program serves already, as a process group of Python does.
  if (scheme == "tcp" || scheme == "store") {
    const size_t colon = rest.rfind(':');
    StoreLocation location = tcp_location(rest.substr(0, colon),
                                          colon == std::string::npos ? "" : rest.substr(colon + 1),
                                          "init_method '" + url + "'");
    location.hosted_by_launcher |= scheme == "store";
    return location;
  }
  if (scheme == "file" && rest.starts_with('/')) {
    return {.path = path_of_url(rest)};
  }
  throw UsageError("init_method '" + printable(url) +
                   "' is none of env://, tcp://host:port and file:///path");
}

std::string StoreLocation::to_string() const {
  return is_file() ? "file://" + path : "tcp://" + Endpoint{host, port}.to_string();
}

}  // namespace tensorcall::detail
