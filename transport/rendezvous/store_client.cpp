#include <algorithm>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/store_client.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

[[noreturn]] void throw_store_failure(const std::string& cause) {
  C10_THROW_ERROR(DistStoreError, cause);
}

Bytes text_of_value(const std::vector<uint8_t>& value) {
  return {value.begin(), value.end()};
}

std::vector<uint8_t> value_of_text(const std::optional<Bytes>& text) {
  return {text.value().begin(), text.value().end()};
}

Deadline store_deadline(std::chrono::milliseconds timeout) {
  return deadline_after(std::min<std::chrono::milliseconds>(timeout, std::chrono::years(50)));
}

}  // namespace

StoreClient::StoreClient(Descriptor socket, const Endpoint& server, const Signer& signer,
                         Deadline deadline)
    : connection_(std::move(socket)) {
  const Credentials credentials = store_credentials(signer, /*is_server=*/false);
  Handshake handshake(credentials, Handshake::AsDialer{kStoreServerRank});
  try {
    while (!connection_.shake_hands(handshake)) {
      if (!wait_for_socket(connection_.socket(), /*writable=*/false, deadline)) {
        throw_store_failure("what listens at " + server.to_string() + " does not answer");
      }
    }
  } catch (const HandshakeRefused& error) {
    throw UsageError("cannot meet at " + server.to_string() + ": " + error.what());
  } catch (const WrongToken&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw_store_failure(error.what());
  }
}

std::optional<Message> StoreClient::exchange(StoreOperation operation, const StoreRequest& request,
                                             Deadline deadline) try {
  const std::scoped_lock lock(mutex_);
  Bytes frame;
  append_frame(frame, {make_header(ServiceId::Transport, operation, ++requests_), pack(request)});
  for (std::string_view rest = frame;;) {
    rest.remove_prefix(connection_.write(rest));
    if (rest.empty() && connection_.is_flushed()) {
      break;
    }
    if (!wait_for_socket(connection_.socket(), /*writable=*/true, deadline)) {
      connection_.shut_down();  // Nothing can follow half a request.
      return std::nullopt;
    }
  }
  while (connection_.has_input() || wait_for_socket(connection_.socket(), false, deadline)) {
    parser_.commit(connection_.read(parser_.space()));
    while (auto reply = parser_.next(kMostStoreBytes)) {
      if (reply->header.id == requests_) {  // Any other answers a wait that was given up.
        return reply;
      }
    }
  }
  return std::nullopt;
} catch (const ConnectionBroken& error) {
  throw_store_failure(error.what());
}

std::optional<Bytes> StoreClient::ask(StoreOperation operation, const StoreRequest& request) {
  std::optional<Message> reply = exchange(operation, request, store_deadline(timeout_));
  if (!reply) {
    throw_store_failure("the store timed out on '" + request.key + "'");
  }
  return unpack<std::optional<Bytes>>(std::move(reply->body));
}

std::optional<Bytes> StoreClient::await(const std::string& key, Deadline deadline) {
  std::optional<Message> reply = exchange(StoreOperation::Get, {key}, deadline);
  return reply ? unpack<std::optional<Bytes>>(std::move(reply->body)) : std::nullopt;
}

void StoreClient::await_hangup(Deadline deadline) {
  const std::scoped_lock lock(mutex_);
  wait_for_socket(connection_.socket(), /*writable=*/false, deadline);
}

c10::intrusive_ptr<c10d::Store> StoreClient::clone() {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(this);
}

void StoreClient::set(const std::string& key, const std::vector<uint8_t>& value) {
  ask(StoreOperation::Set, {key, text_of_value(value)});
}

void StoreClient::append(const std::string& key, const std::vector<uint8_t>& value) {
  ask(StoreOperation::Append, {key, text_of_value(value)});
}

std::vector<uint8_t> StoreClient::compareSet(const std::string& key,
                                             const std::vector<uint8_t>& expected,
                                             const std::vector<uint8_t>& value) {
  return value_of_text(
      ask(StoreOperation::CompareSet, {key, text_of_value(value), text_of_value(expected)}));
}

std::vector<uint8_t> StoreClient::get(const std::string& key) {
  return value_of_text(ask(StoreOperation::Get, {key}));
}

int64_t StoreClient::add(const std::string& key, int64_t value) {
  return std::stoll(ask(StoreOperation::Add, {key, std::to_string(value)}).value());
}

bool StoreClient::deleteKey(const std::string& key) {
  return ask(StoreOperation::Delete, {key}).has_value();
}

bool StoreClient::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(keys, [this](const std::string& key) {
    return ask(StoreOperation::Check, {key}).has_value();
  });
}

int64_t StoreClient::getNumKeys() {
  return std::stoll(ask(StoreOperation::Count, {}).value());
}

void StoreClient::wait(const std::vector<std::string>& keys,
                       const std::chrono::milliseconds& timeout) {
  const Deadline deadline = store_deadline(timeout);
  for (const std::string& key : keys) {
    if (!await(key, deadline)) {
      throw_store_failure("the store timed out waiting for '" + key + "'");
    }
  }
}

}  // namespace tensorcall::detail
