#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/store_server.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

StoreServer::StoreServer(Descriptor listener, const Signer& signer, size_t most_pending)
    : credentials_(store_credentials(signer, /*is_server=*/true)) {
  loop_.post([this, most_pending, socket = std::make_shared<Descriptor>(std::move(listener))] {
    listener_.emplace(loop_, credentials_, std::move(*socket),
                      Listener::Config{most_pending, std::bind_front(&StoreServer::admit, this)});
  });
}

StoreServer::~StoreServer() {
  loop_.post([this] {
    listener_.reset();
    clients_.clear();
  });
  loop_.stop();
}

void StoreServer::admit(std::shared_ptr<Connection> connection) {
  // A client whose host has vanished would otherwise keep its descriptor for good.
  limit_silence(connection->socket(), std::chrono::minutes(5), /*even_if_idle=*/true);
  Client& client = clients_.emplace_back();
  client.connection = std::move(connection);
  serve(client);
}

void StoreServer::serve(Client& client) try {
  if (!client.watch) {
    client.watch.emplace(loop_, client.connection->socket(), [this, &client] { serve(client); });
  }
  do {
    client.parser.commit(client.connection->read(client.parser.space()));
    while (auto request = client.parser.next(kMostStoreBytes)) {
      on_request(client, std::move(*request));
    }
  } while (client.connection->has_input());
  client.unsent.erase(0, client.connection->write(client.unsent));
  client.watch->want(true, !client.unsent.empty() || !client.connection->is_flushed());
} catch (const std::exception&) {
  clients_.remove_if([&](const Client& other) { return &other == &client; });
}

void StoreServer::on_request(Client& client, Message message) {
  const auto operation = static_cast<StoreOperation>(message.header.kind);
  auto request = unpack<StoreRequest>(std::move(message.body));
  const std::string key = request.key;
  const bool existed = values_.contains(key);
  client.awaited.reset();
  if (operation == StoreOperation::Get && !existed) {
    client.awaited = {key, message.header.id};
    return;
  }
  reply(client, message.header.id, apply(operation, std::move(request)));
  if (!existed && values_.contains(key)) {
    wake_those_awaiting(key);
  }
}

std::optional<Bytes> StoreServer::apply(StoreOperation operation, StoreRequest request) {
  const auto found = values_.find(request.key);
  const bool exists = found != values_.end();
  switch (operation) {
    case StoreOperation::Set:
      values_[request.key] = std::move(request.value);
      return std::nullopt;
    case StoreOperation::Append:
      values_[request.key] += request.value;
      return std::nullopt;
    case StoreOperation::Check:
      return exists ? std::optional(Bytes()) : std::nullopt;
    case StoreOperation::Get:
      return found->second;
    case StoreOperation::Add: {
      const int64_t sum = (exists ? std::stoll(found->second) : 0) + std::stoll(request.value);
      return values_[request.key] = std::to_string(sum);
    }
    case StoreOperation::CompareSet:
      // As in libtorch's stores, a key that is missing matches only an empty value.
      if (request.expected == (exists ? found->second : Bytes())) {
        return values_[request.key] = std::move(request.value);
      }
      return exists ? found->second : request.expected;
    case StoreOperation::Delete:
      return values_.erase(request.key) != 0 ? std::optional(Bytes()) : std::nullopt;
    case StoreOperation::Count:
      return std::to_string(values_.size());
  }
  Reader::fail("it is of an unknown kind");
}

void StoreServer::wake_those_awaiting(const std::string& key) {
  for (Client& client : clients_) {
    if (client.awaited && client.awaited->first == key) {
      reply(client, std::exchange(client.awaited, std::nullopt)->second, values_.at(key));
      client.watch->want(true, true);
    }
  }
}

void StoreServer::reply(Client& client, uint64_t id, const std::optional<Bytes>& value) {
  append_frame(client.unsent, {{.id = id}, pack(value)});
}

}  // namespace tensorcall::detail
