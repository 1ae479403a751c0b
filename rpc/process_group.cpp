#include <tensorcall/agent/membership.h>
#include <tensorcall/rpc/assembly.h>
#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

namespace tensorcall {

c10::intrusive_ptr<c10d::Backend> init_process_group(const Options& options, Duration timeout) {
  detail::deadline_after(timeout);
  detail::GroupConfig group = detail::resolve_group(options);
  group.name = "rank" + std::to_string(group.rank);
  c10::intrusive_ptr<c10d::Backend> gloo;
  detail::explain_start_up("at " + group.store.to_string(), [&] {
    detail::Rendezvous rendezvous(group);
    gloo = detail::connect_gloo(rendezvous, timeout);
  });
  return gloo;
}

Agent init_rpc(const std::string& name, const Registry& registry,
               c10::intrusive_ptr<c10d::Backend> group, const Options& options) {
  if (!group) {
    throw UsageError("init_rpc was given a null process group");
  }
  if (options.backend == Backend::TensorPipe) {
    throw UsageError("init_rpc was given a process group, and options.backend is TensorPipe");
  }
  detail::check_worker_name(name);
  const detail::TransportConfig config = detail::resolve_transport(options);
  const detail::Rank rank = group->getRank();
  std::vector<detail::Member> members;
  detail::explain_start_up("over the given process group", [&] {
    for (std::string& other : detail::exchange_names(*group, name, options.startup_timeout)) {
      members.push_back({std::move(other), static_cast<detail::Rank>(members.size())});
    }
  });
  detail::check_no_conflict(members);
  return detail::assemble_agent(members, rank, registry, options, config.buffers,
                                detail::make_process_group_transport(std::move(group), config));
}

}  // namespace tensorcall
