#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::detail {
namespace {

void require(bool holds, const std::string& complaint) {
  if (!holds) {
    throw UsageError(complaint);
  }
}

int required(std::optional<int> value, const std::string& option, const std::string& variable) {
  if (!value) {
    throw UsageError("the " + option + " is missing: set options." + option + " or " + variable +
                     ", or start the program with a launcher such as tensorcall-run");
  }
  return *value;
}

bool flag(std::optional<bool> option, const char* variable, bool fallback) {
  return option ? *option : env_flag(variable).value_or(fallback);
}

std::optional<std::string> trimmed_option(const std::optional<std::string>& option) {
  return option ? std::optional(trimmed(*option)) : std::nullopt;
}

Backend backend_from_environment() {
  const auto named = [](Backend backend) { return std::pair(name_of(backend), backend); };
  return env_choice("TENSORCALL_BACKEND", {named(Backend::Auto), named(Backend::TensorPipe),
                                           named(Backend::ProcessGroup)})
      .value_or(Backend::Auto);
}

std::optional<LogLevel> log_level_from_environment() {
  return env_choice<LogLevel>("TENSORCALL_LOG_LEVEL", {{"debug", LogLevel::Debug},
                                                       {"info", LogLevel::Info},
                                                       {"warning", LogLevel::Warning},
                                                       {"off", LogLevel::Off}});
}

std::optional<PortRange> port_range_from_environment() {
  const auto range = env_string("TENSORCALL_PORT_RANGE");
  if (!range) {
    return std::nullopt;
  }
  const size_t dash = range->find('-');
  const auto first = parse_port(trimmed(range->substr(0, dash)));
  const auto last =
      dash == std::string::npos ? std::nullopt : parse_port(trimmed(range->substr(dash + 1)));
  if (!first || !last) {
    refuse_setting("TENSORCALL_PORT_RANGE", "like 30000-30099", *range);
  }
  return PortRange{*first, *last};
}

Addressing resolve_addressing(const Options& options) {
  Addressing addressing{trimmed_option(options.network_interface), trimmed_option(options.address),
                        options.port_range ? options.port_range : port_range_from_environment()};
  if (!addressing.network_interface && !addressing.address) {
    addressing.network_interface = env_string("TENSORCALL_INTERFACE");
    addressing.address = env_string("TENSORCALL_ADDRESS");
  }
  if (const auto& ports = addressing.port_range) {
    require(ports->first > 0 && ports->first <= ports->last,
            "the port range " + std::to_string(ports->first) + "-" + std::to_string(ports->last) +
                " must start above 0 and not end before it starts");
  }
  return addressing;
}

void check_ranges(const Options& options) {
  require(options.num_worker_threads >= 1, "options.num_worker_threads must be at least 1");
  require(options.max_threads >= options.num_worker_threads,
          "options.max_threads must be at least options.num_worker_threads");
  require(options.rpc_timeout >= Duration::zero(), "options.rpc_timeout cannot be negative");
  require(options.startup_timeout >= Duration::zero(),
          "options.startup_timeout cannot be negative");
  // The library's own messages need this much.
  require(options.limits.max_depth >= 8, "options.limits.max_depth must be at least 8");
  require(options.limits.max_message_bytes >= 4096,
          "options.limits.max_message_bytes must be at least 4096");
  require(options.limits.max_queued_bytes >= 65536,
          "options.limits.max_queued_bytes must be at least 65536");
  require(options.limits.max_unauthenticated_connections >= 1,
          "options.limits.max_unauthenticated_connections must be at least 1");
}

Duration resolve_heartbeat_timeout(const Options& options) {
  Duration timeout = std::chrono::seconds(10);
  if (options.heartbeat_timeout) {
    timeout = *options.heartbeat_timeout;
  } else if (const auto seconds = env_seconds("TENSORCALL_HEARTBEAT_TIMEOUT")) {
    timeout = std::chrono::ceil<Duration>(std::chrono::duration<double>(*seconds));
  }
  require(timeout == Duration::zero() || timeout >= std::chrono::milliseconds(100),
          "the heartbeat timeout must be zero or at least 100 ms, not " + to_text(timeout));
  return timeout;
}

bool resolve_encryption(const Options& options) {
  return flag(options.encrypt, "TENSORCALL_ENCRYPT", true);
}

/// What a fixed and a dynamic group have in common.
void resolve_meeting(const Options& options, GroupConfig& group) {
  group.store = StoreLocation::parse(options.init_method);
  group.timeout = options.startup_timeout;
  group.token = resolve_token(options.token);
  group.allow_unauthenticated =
      flag(options.allow_unauthenticated, "TENSORCALL_ALLOW_UNAUTHENTICATED", false);
  group.addressing = resolve_addressing(options);
  group.most_strangers =
      std::min<size_t>(options.limits.max_unauthenticated_connections, kMaxRanks);
  group.encrypt = resolve_encryption(options);
}

}  // namespace

// A worker that is typed into the shell of a step's only task is that step's whole world.

std::optional<int> given_rank(const Options& options) {
  if (options.rank) {
    return options.rank;
  }
  return !options.dynamic && is_in_lone_slurm_shell() ? 0 : rank_from_environment();
}

std::optional<int> given_world_size(const Options& options) {
  if (options.world_size) {
    return options.world_size;
  }
  return is_in_lone_slurm_shell() ? 1 : world_size_from_environment();
}

void require_fixed_size(const Options& options) {
  require(!options.dynamic, "a process group has a fixed size, so options.dynamic must be off");
}

GroupConfig resolve_group(const Options& options) {
  check_ranges(options);
  require_fixed_size(options);
  GroupConfig group;
  group.rank = required(given_rank(options), "rank", "RANK");
  group.world_size = required(given_world_size(options), "world_size", "WORLD_SIZE");
  require(group.world_size >= 1,
          "the world size must be at least 1, not " + std::to_string(group.world_size));
  require(group.rank >= 0 && group.rank < group.world_size, "rank " + std::to_string(group.rank) +
                                                                " is outside a world of size " +
                                                                std::to_string(group.world_size));
  require(group.world_size <= kMaxRanks,
          "the world size must be at most " + std::to_string(kMaxRanks));
  resolve_meeting(options, group);
  return group;
}

GroupConfig resolve_dynamic_group(const Options& options, Backend backend) {
  require(!options.world_size,
          "a dynamic group has no world size, so leave options.world_size unset");
  require(backend != Backend::ProcessGroup,
          "a dynamic group needs the tensorpipe backend, and process_group was asked for");
  if (const auto obstacle = tensorpipe_obstacle()) {
    throw UsageError("a dynamic group needs TensorPipe, and this worker cannot use it: " +
                     *obstacle);
  }
  GroupConfig group;
  group.dynamic = true;
  const auto rank = given_rank(options);
  require(rank.value_or(0) >= 0 && rank.value_or(0) < kMaxRanks,
          "the rank must be from 0 to " + std::to_string(kMaxRanks - 1));
  group.rank = rank.value_or(GroupConfig::kAnyRank);
  resolve_meeting(options, group);
  return group;
}

TransportConfig resolve_transport(const Options& options) {
  check_ranges(options);
  return {options.backend ? *options.backend : backend_from_environment(),
          flag(options.same_host_shortcuts, "TENSORCALL_SAME_HOST_SHORTCUTS", true),
          flag(options.pipe_everything, "TENSORCALL_PIPE_EVERYTHING", false),
          options.limits,
          std::make_shared<BufferPool>(options.buffer_pool_bytes),
          resolve_heartbeat_timeout(options),
          flag(options.device_channels, "TENSORCALL_DEVICE_CHANNELS", true),
          flag(options.cuda_gdr, "TENSORCALL_CUDA_GDR", false),
          options.devices,
          resolve_encryption(options)};
}

MonitorConfig prepare_monitoring(const Options& options) {
  if (const auto level = options.log_level ? options.log_level : log_level_from_environment()) {
    set_log_level(*level);
  }
  MonitorConfig config{options.trace ? *options.trace : env_string("TENSORCALL_TRACE").value_or(""),
                       flag(options.status, "TENSORCALL_STATUS", true)};
  if (!config.trace_folder.empty()) {
    prepare_trace_folder(config.trace_folder);
  }
  return config;
}

void explain_start_up(const std::string& where, c10::function_ref<void()> step) {
  try {
    step();
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    throw Error("start-up " + where +
                " failed: " + Failure::thrown(std::current_exception()).message);
  }
}

}  // namespace tensorcall::detail
