#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/rpc/connect.h>
#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/transport/process_group/process_group_transport.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

struct Vote {
  Backend wanted;
  std::optional<std::string> tensorpipe_obstacle;
  bool encrypt;
};

/// Every rank sees the same votes, and so comes to the same end.
Backend agree_on_backend(Rendezvous& rendezvous, const TransportConfig& config) {
  std::vector<Bytes> votes =
      rendezvous.all_gather(pack(Vote{config.backend, tensorpipe_obstacle(), config.encrypt}));
  std::optional<std::string> insists;
  std::optional<std::string> objection;
  std::optional<std::string> encrypts;
  std::optional<std::string> sends_plainly;
  bool fallback_was_asked_for = false;
  for (const Member& member : rendezvous.members()) {
    const auto vote = unpack<Vote>(std::move(votes[member.rank]));
    (vote.encrypt ? encrypts : sends_plainly) = member.name;
    if (vote.wanted == Backend::TensorPipe) {
      insists = member.name;
    }
    if (vote.wanted == Backend::ProcessGroup) {
      objection = member.name + " asks for the process_group backend";
      fallback_was_asked_for = true;
    } else if (vote.tensorpipe_obstacle && !objection) {
      objection = member.name + " cannot use TensorPipe: " + *vote.tensorpipe_obstacle;
    }
  }
  if (encrypts && sends_plainly) {
    throw UsageError(describe_encryption_conflict(*encrypts, *sends_plainly));
  }
  if (!objection) {
    return Backend::TensorPipe;
  }
  if (insists) {
    throw UsageError(*insists + " asks for the tensorpipe backend, but " + *objection);
  }
  if (!fallback_was_asked_for && rendezvous.config().rank == 0) {
    log_warning(rendezvous.config().name,
                "the group uses the process_group backend, because " + *objection);
  }
  return Backend::ProcessGroup;
}

ConnectedBackend connect_tensorpipe(Rendezvous& rendezvous, const TransportConfig& config) {
  const GroupConfig& group = rendezvous.config();
  WorkerSockets sockets =
      open_worker_sockets(group.name, rendezvous.local_address(), group.addressing.port_range);
  std::vector<Bytes> contacts = rendezvous.all_gather(pack(sockets.contact));
  ConnectedBackend connection{nullptr, Backend::TensorPipe, std::move(sockets.status_socket)};
  connection.transport =
      make_tensorpipe_transport(group, config, rendezvous.job(), group.rank, std::move(sockets));
  for (Rank peer = 0; peer < group.world_size; ++peer) {
    const auto contact = unpack<Contact>(std::move(contacts[peer]));
    connection.status_endpoints.push_back(contact.endpoint);
    if (peer != group.rank) {
      connection.transport->add_peer(peer, contact);
    }
  }
  return connection;
}

ConnectedBackend connect_process_group(Rendezvous& rendezvous, const TransportConfig& config) {
  auto [holder, socket] = bind_port_pair(rendezvous.local_address());
  ConnectedBackend connection{
      nullptr, Backend::ProcessGroup, std::move(socket), {}, std::move(holder)};
  for (Bytes& endpoint : rendezvous.all_gather(pack(local_endpoint(connection.status_socket)))) {
    connection.status_endpoints.push_back(unpack<Endpoint>(std::move(endpoint)));
  }
  connection.transport = make_gloo_transport(rendezvous, config);
  return connection;
}

}  // namespace

ConnectedBackend connect(Directory& directory, const TransportConfig& config) {
  WorkerSockets sockets = directory.take_sockets();
  Descriptor status_socket = std::move(sockets.status_socket);
  return {make_tensorpipe_transport(directory.config(), config, directory.job(),
                                    directory.self().id, std::move(sockets)),
          Backend::TensorPipe, std::move(status_socket)};
}

ConnectedBackend connect(Rendezvous& rendezvous, const TransportConfig& config) {
  return rendezvous.together([&] {
    return agree_on_backend(rendezvous, config) == Backend::TensorPipe
               ? connect_tensorpipe(rendezvous, config)
               : connect_process_group(rendezvous, config);
  });
}

}  // namespace tensorcall::detail
