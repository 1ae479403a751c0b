#pragma once

#include <mutex>
#include <optional>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/base/endpoint.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/connection/connection.h>
#include <tensorcall/transport/rendezvous/store_protocol.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// A StoreServer's client, which Gloo and NCCL can use too. As with libtorch's stores, a failure is
/// a c10::DistError.
///
/// Any thread may call any method. `mutex_` lets one request be under way at a time.
class StoreClient final : public c10d::Store {
 public:
  /// Shakes hands over a connected socket. A server with another token is a UsageError.
  StoreClient(Descriptor socket, const Endpoint& server, const Signer& signer, Deadline deadline);

  /// Returns the key's value as soon as it has one, or nothing at the deadline.
  std::optional<Bytes> await(const std::string& key, Deadline deadline);
  /// Returns when the server has closed, or at the deadline.
  void await_hangup(Deadline deadline);

  c10::intrusive_ptr<Store> clone() override;
  void set(const std::string& key, const std::vector<uint8_t>& value) override;
  void append(const std::string& key, const std::vector<uint8_t>& value) override;
  std::vector<uint8_t> compareSet(const std::string& key, const std::vector<uint8_t>& expected,
                                  const std::vector<uint8_t>& value) override;
  std::vector<uint8_t> get(const std::string& key) override;
  int64_t add(const std::string& key, int64_t value) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  int64_t getNumKeys() override;
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;

 private:
  /// Returns the frame of the reply, or nothing at the deadline.
  std::optional<Message> exchange(StoreOperation operation, const StoreRequest& request,
                                  Deadline deadline);
  /// Does the same within the store's timeout, and returns what the reply says.
  std::optional<Bytes> ask(StoreOperation operation, const StoreRequest& request);

  std::mutex mutex_;
  Connection connection_;
  FrameParser parser_;
  uint64_t requests_ = 0;
};

}  // namespace tensorcall::detail
