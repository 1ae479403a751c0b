#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/settings.h>
#include <tensorcall/transport/collectives/collectives.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/rendezvous/rendezvous.h>

namespace tensorcall {
namespace {

c10::intrusive_ptr<c10d::Backend> init_mpi_group(const Options& options, Duration timeout) {
  const std::optional<int> rank = detail::given_rank(options);
  const std::optional<int> size = detail::given_world_size(options);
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
  config.name = detail::name_of_rank(config.rank);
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

}  // namespace tensorcall
