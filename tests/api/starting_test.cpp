#include <cstdlib>

#include "api/user.h"

namespace user {
namespace {

TEST_CASE("API: options and their defaults", "[api]") {
  const rpc::Options options;
  REQUIRE((!options.rank && !options.world_size && options.init_method == "env://"));
  REQUIRE((options.startup_timeout == 5min && options.rpc_timeout == 60s && !options.dynamic));
  REQUIRE((!options.backend && !options.same_host_shortcuts && !options.pipe_everything));
  REQUIRE((!options.network_interface && !options.address && !options.port_range));
  REQUIRE((!options.token && !options.allow_unauthenticated && !options.heartbeat_timeout));
  REQUIRE((options.num_worker_threads == 16 && options.max_threads == 1024));
  REQUIRE(options.buffer_pool_bytes == 512 << 20);
  REQUIRE((!options.on_join && !options.on_loss && !options.encrypt));

  const rpc::Limits limits = options.limits;
  REQUIRE((limits.max_message_bytes == uint64_t{64} << 30 && limits.max_tensors == 1 << 20));
  REQUIRE((limits.max_depth == 256 && limits.max_queued_bytes == 1 << 30));
  REQUIRE(limits.max_unauthenticated_connections == 128);
}

// Designated initializers must keep the order of the fields, so this pins it.
TEST_CASE("API: options can be set by name", "[api]") {
  const Folder folder;
  rpc::Options options{.rank = 0,
                       .world_size = 1,
                       .init_method = folder.options().init_method,
                       .startup_timeout = 1min,
                       .dynamic = false,
                       .backend = rpc::Backend::Auto,
                       .same_host_shortcuts = false,
                       .pipe_everything = true,
                       .network_interface = "lo",
                       .address = std::nullopt,
                       .port_range = std::nullopt,
                       .token = "secret",
                       .allow_unauthenticated = false,
                       .encrypt = true,
                       .num_worker_threads = 2,
                       .max_threads = 4,
                       .rpc_timeout = 5min,
                       .buffer_pool_bytes = 0,
                       .limits = {.max_message_bytes = 1 << 20,
                                  .max_tensors = 10,
                                  .max_depth = 10,
                                  .max_queued_bytes = 1 << 20,
                                  .max_unauthenticated_connections = 10},
                       .heartbeat_timeout = 1min,
                       .on_join = [](const rpc::WorkerInfo&) {},
                       .on_loss = [](const rpc::PeerLoss&) {},
                       .log_level = rpc::LogLevel::Warning,
                       .trace = "",
                       .status = true,
                       .devices = {},
                       .device_maps = {},
                       .device_channels = false,
                       .cuda_gdr = false};
  REQUIRE(rpc::init_rpc("solo", {}, options).get_rpc_timeout() == 5min);

  const rpc::PortRange ports{.first = 2, .last = 1};
  options.port_range = ports;
  REQUIRE(ports.first > ports.last);
  REQUIRE_THROWS_AS(rpc::init_rpc("solo", {}, options), rpc::UsageError);

  const rpc::PeerLoss loss{.worker = {"other", 1}, .cause = "it left", .graceful = true};
  REQUIRE((loss.worker.rank == 1 && loss.cause == "it left" && loss.graceful));
}

TEST_CASE("API: device maps", "[api]") {
  const Folder folder;
  rpc::Options options = folder.options();
  REQUIRE((options.devices.empty() && !options.device_channels && !options.cuda_gdr));
  const rpc::DevicePair pair(c10::Device("cuda"), c10::Device("cuda:1"));
  REQUIRE((pair.from.index() == 0 && pair.to.index() == 1));
  REQUIRE((pair == rpc::DevicePair(0, 1) && pair == rpc::DevicePair("cuda:0", "cuda:1")));

  const rpc::DeviceMap map{{"cpu", "cpu"}};
  options.set_device_map("solo", map);
  const rpc::PeerDeviceMap& added = options.device_maps.at(0);
  REQUIRE((added.peer.name == "solo" && added.map == map));
  REQUIRE(rpc::init_rpc("solo", {}, options).get_workers().size() == 1);
}

TEST_CASE("API: the version", "[api]") {
  REQUIRE(TENSORCALL_VERSION == std::to_string(TENSORCALL_VERSION_MAJOR) + "." +
                                    std::to_string(TENSORCALL_VERSION_MINOR) + "." +
                                    std::to_string(TENSORCALL_VERSION_PATCH));
}

TEST_CASE("API: process groups", "[api]") {
  const Folder folder;
  REQUIRE(rpc::has_collectives(rpc::Collectives::Gloo));
  STATIC_REQUIRE(rpc::Collectives::Mpi != rpc::Collectives::Nccl);
  const c10::intrusive_ptr<c10d::Backend> group =
      rpc::init_process_group(rpc::Collectives::Gloo, folder.options(), 1min);
  REQUIRE_THROWS_AS(rpc::init_rpc("solo", {}, group, {.backend = rpc::Backend::TensorPipe}),
                    rpc::UsageError);
  const rpc::Agent agent =
      rpc::init_rpc("solo", {}, group, {.backend = rpc::Backend::ProcessGroup});
  REQUIRE(agent.get_workers().size() == 1);
}

TEST_CASE("API: launching", "[api]") {
  rpc::LaunchOptions options;
  REQUIRE((options.nproc_per_node == 1 && options.nnodes == 1 && options.node_rank == 0));
  REQUIRE((options.master_addr.empty() && options.master_port == 0 && options.token_file.empty()));
  REQUIRE((options.threads_per_worker == 0 && !options.prefix_output && !options.elastic));
  REQUIRE(options.grace_period == 5s);

  options = {.nproc_per_node = 1,
             .nnodes = 3,
             .node_rank = 2,
             .master_addr = "127.0.0.1",
             .master_port = 7,
             .token_file = "",
             .threads_per_worker = 4,
             .prefix_output = true,
             .grace_period = 1s,
             .elastic = false};
  const std::string check =
      "[ $RANK$WORLD_SIZE$LOCAL_RANK$LOCAL_WORLD_SIZE$GROUP_RANK$GROUP_WORLD_SIZE = 230123 ] && "
      "[ $MASTER_ADDR:$MASTER_PORT/$OMP_NUM_THREADS = 127.0.0.1:7/4 ] && exit 9";
  REQUIRE(rpc::launch(options, {"sh", "-c", check}) == 9);

  // NOLINTBEGIN(concurrency-mt-unsafe): no worker is running.
  ::setenv("RANK", "1", 1);
  ::setenv("WORLD_SIZE", "2", 1);
  const bool is_worker = rpc::rank_from_environment() == 1 &&
                         rpc::world_size_from_environment() == 2 &&
                         !rpc::spawn_workers(2, nullptr) && !rpc::spawn_workers(options, nullptr);
  ::unsetenv("RANK");
  ::unsetenv("WORLD_SIZE");
  // NOLINTEND(concurrency-mt-unsafe)
  REQUIRE(is_worker);
}

}  // namespace
}  // namespace user
