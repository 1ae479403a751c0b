#pragma once

#include <list>
#include <map>
#include <optional>

#include <tensorcall/transport/connection/listener.h>
#include <tensorcall/transport/rendezvous/store_protocol.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// Serves a group's store to those who have its token. libtorch's TCPStore would let anybody who
/// can reach it change its keys, fill its memory and use up its descriptors.
///
/// The state belongs to a loop of its own.
class StoreServer {
 public:
  /// `most_pending` bounds the connections that have yet to show the token.
  StoreServer(Descriptor listener, const Signer& signer, size_t most_pending);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  /// Frees the port, and then hangs up on the clients.
  ~StoreServer();

 private:
  struct Client {
    std::shared_ptr<Connection> connection;
    std::optional<EventLoop::Watch> watch;
    FrameParser parser;
    Bytes unsent;
    /// The key that it waits for, and the id of that request.
    std::optional<std::pair<std::string, uint64_t>> awaited;
  };

  void admit(std::shared_ptr<Connection> connection);
  void serve(Client& client);
  void on_request(Client& client, Message message);
  /// Returns the reply of an operation that does not wait.
  std::optional<Bytes> apply(StoreOperation operation, StoreRequest request);
  void wake_those_awaiting(const std::string& key);
  static void reply(Client& client, uint64_t id, const std::optional<Bytes>& value);

  const Credentials credentials_;
  std::map<std::string, Bytes> values_;
  std::list<Client> clients_;
  std::optional<Listener> listener_;
  EventLoop loop_{"tensorcall-meet"};
};

}  // namespace tensorcall::detail
