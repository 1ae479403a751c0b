#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/agent/calls/device_plan.h>
#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/base/logging.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/backend.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall {

/// How a worker starts. What is left unset comes from the environment variable named with it.
struct Options {
  /// RANK, or mpirun's or Slurm's variable.
  std::optional<int> rank = {};
  /// WORLD_SIZE, likewise.
  std::optional<int> world_size = {};
  /// Where the workers meet: "env://" (MASTER_ADDR and MASTER_PORT), "tcp://host:port", where rank
  /// 0 listens, or "file:///path".
  std::string init_method = "env://";
  /// How long to wait for the others. Zero is unlimited.
  Duration startup_timeout = std::chrono::minutes(5);
  /// Members join and leave, and no world size is given. The rank may be left unset too. Needs the
  /// TensorPipe backend.
  bool dynamic = false;

  /// TENSORCALL_BACKEND: auto (the default), tensorpipe or process_group.
  std::optional<Backend> backend = {};
  /// TENSORCALL_SAME_HOST_SHORTCUTS, default on. Off, all goes over TCP, as between two hosts.
  std::optional<bool> same_host_shortcuts = {};
  /// TENSORCALL_PIPE_EVERYTHING, default off. On, small calls go through TensorPipe too.
  std::optional<bool> pipe_everything = {};

  /// TENSORCALL_INTERFACE: the network interface to listen on, such as "eth0". By default it is the
  /// one that reaches the store, or loopback if all workers are on one host.
  std::optional<std::string> network_interface = {};
  /// TENSORCALL_ADDRESS: the same, as an address or name of this host. Peers are told to use it.
  std::optional<std::string> address = {};
  /// TENSORCALL_PORT_RANGE, as "30000-30099": the ports to listen on. By default the system picks.
  std::optional<PortRange> port_range = {};

  /// TENSORCALL_TOKEN: the secret that workers prove to each other. A job that reaches beyond
  /// loopback needs one. Without one, only this user's processes get in. It never crosses the wire.
  std::optional<std::string> token = {};
  /// TENSORCALL_ALLOW_UNAUTHENTICATED, default off. On, a job with no token admits anybody.
  std::optional<bool> allow_unauthenticated = {};
  /// TENSORCALL_ENCRYPT, default on: whether calls between hosts are encrypted. Off is for a
  /// network that you trust. All workers must agree.
  std::optional<bool> encrypt = {};

  /// How many handlers run at once. One that waits on a future does not count.
  int num_worker_threads = 16;
  /// The most threads that the pool has, waiting ones included. Beyond it, calls stay queued. Work
  /// that those threads may be waiting for has a reserve of twice `num_worker_threads`.
  int max_threads = 1024;
  /// The timeout of a call that has none of its own. Zero is unlimited.
  Duration rpc_timeout = std::chrono::seconds(60);
  /// Bytes of receive buffers that are kept for reuse while no tensor needs them.
  size_t buffer_pool_bytes = size_t{512} << 20U;
  Limits limits = {};

  /// TENSORCALL_HEARTBEAT_TIMEOUT, in seconds, default 10: how long a peer may be silent before it
  /// is lost for good. At least 100 ms, or zero to wait for ever, as under a debugger.
  std::optional<Duration> heartbeat_timeout = {};
  /// In a dynamic group, is called once for each other member, those already there included. The
  /// two callbacks run on the pool, in order and one at a time, possibly before `init_rpc` returns.
  std::function<void(const WorkerInfo&)> on_join = {};
  /// Is called once for each member that dies, cannot be reached, or leaves a dynamic group.
  std::function<void(const PeerLoss&)> on_loss = {};

  /// TENSORCALL_LOG_LEVEL: debug, info, warning or off. If set, it is given to `set_log_level`.
  std::optional<LogLevel> log_level = {};
  /// TENSORCALL_TRACE: a folder in which to record a trace. Empty, the default, records none.
  std::optional<std::string> trace = {};
  /// TENSORCALL_STATUS, default on: whether this worker answers tensorcall-status.
  std::optional<bool> status = {};

  /// The accelerators that this worker may use. Empty allows any that a map or a placement names.
  std::vector<c10::Device> devices = {};
  /// What `set_device_map` has added.
  std::vector<PeerDeviceMap> device_maps = {};
  /// TENSORCALL_DEVICE_CHANNELS, default on. Off, devices' tensors go through pinned host memory.
  std::optional<bool> device_channels = {};
  /// TENSORCALL_CUDA_GDR, default off. On, GPUs on two hosts try GPUDirect RDMA over InfiniBand.
  std::optional<bool> cuda_gdr = {};

  /// Says where the tensors of this worker's calls to a peer go. Results and fetches go the other
  /// way, so the map must be one-to-one. A second map for the same peer adds to the first.
  void set_device_map(Target peer, DeviceMap map) {
    device_maps.push_back({std::move(peer), std::move(map)});
  }
};

}  // namespace tensorcall
