#include <tensorcall/agent/membership.h>
#include <tensorcall/rpc/assembly.h>
#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/transport/process_group/collectives.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

namespace tensorcall {
namespace {

c10::intrusive_ptr<c10d::Backend> init_mpi_group(const Options& options, Duration timeout) {
  const std::optional<int> rank = options.rank ? options.rank : rank_from_environment();
  const std::optional<int> size =
      options.world_size ? options.world_size : world_size_from_environment();
  auto group = detail::connect_mpi(timeout);
  // Under another launcher each process is an MPI job of its own, and would train alone.
  if (rank.value_or(group->getRank()) != group->getRank() ||
      size.value_or(group->getSize()) != group->getSize()) {
    throw UsageError(c10::str(
        "this process is to be rank ", rank.value_or(group->getRank()), " of ",
        size.value_or(group->getSize()), ", but to MPI it is rank ", group->getRank(), " of ",
        group->getSize(), "; start it with the mpirun of the MPI that tensorcall was built with"));
  }
  return group;
}

/// What a rendezvous would have told of the members.
std::vector<detail::Member> meet_over(c10d::Backend& group, const std::string& name,
                                      Duration timeout) {
  const auto names = detail::exchange_names(group, name, timeout);
  const auto greetings = detail::exchange_names(
      group, std::to_string(detail::kWireVersion) + " " + detail::random_nonce(), timeout);
  std::vector<detail::Member> members;
  members.reserve(greetings.size());
  for (const std::string& greeting : greetings) {
    members.push_back({.name = names[members.size()],
                       .rank = static_cast<detail::Rank>(members.size()),
                       .nonce = greeting.substr(greeting.find(' ') + 1),
                       .version = static_cast<uint32_t>(std::stoul(greeting))});
  }
  return members;
}

}  // namespace

bool has_collectives(Collectives collectives) {
  return collectives == Collectives::Gloo ||
         (collectives == Collectives::Mpi ? detail::built_with_mpi() : detail::built_with_nccl());
}

c10::intrusive_ptr<c10d::Backend> init_process_group(const Options& options, Duration timeout) {
  return init_process_group(Collectives::Gloo, options, timeout);
}

c10::intrusive_ptr<c10d::Backend> init_process_group(Collectives collectives,
                                                     const Options& options, Duration timeout) {
  detail::deadline_after(timeout);
  if (!has_collectives(collectives)) {
    throw UsageError(collectives == Collectives::Mpi
                         ? "tensorcall was built without MPI: install one, and configure it again"
                         : "tensorcall was built without NCCL, which needs a CUDA libtorch, the "
                           "CUDA Toolkit and nccl.h");
  }
  if (collectives == Collectives::Mpi) {
    return init_mpi_group(options, timeout);
  }
  detail::GroupConfig config = detail::resolve_group(options);
  config.name = "rank" + std::to_string(config.rank);
  c10::intrusive_ptr<c10d::Backend> group;
  detail::explain_start_up("at " + config.store.to_string(), [&] {
    detail::Rendezvous rendezvous(config);
    group = rendezvous.together([&] {
      return collectives == Collectives::Nccl ? detail::connect_nccl(rendezvous, timeout)
                                              : detail::connect_gloo(rendezvous, timeout);
    });
  });
  return group;
}

Agent init_rpc(const std::string& name, const Registry& registry,
               c10::intrusive_ptr<c10d::Backend> group, const Options& options) {
  if (!group) {
    throw UsageError("init_rpc was given a null process group");
  }
  if (options.backend == Backend::TensorPipe) {
    throw UsageError("init_rpc was given a process group, and options.backend is TensorPipe");
  }
  detail::require_fixed_size(options);
  detail::check_worker_name(name);
  const detail::TransportConfig transport = detail::resolve_transport(options);
  detail::AgentConfig config = detail::prepare_agent(options, transport.buffers);
  const detail::Rank rank = group->getRank();
  std::vector<detail::Member> members;
  detail::explain_start_up("over the given process group",
                           [&] { members = meet_over(*group, name, options.startup_timeout); });
  config.monitor.job = members.front().nonce;
  detail::check_no_conflict(members);
  return detail::assemble_agent(
      members, rank, registry, std::move(config),
      {detail::make_process_group_transport(std::move(group), transport), Backend::ProcessGroup},
      options.startup_timeout);
}

}  // namespace tensorcall
