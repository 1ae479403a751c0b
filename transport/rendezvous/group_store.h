#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/transport/rendezvous/group_config.h>
#include <tensorcall/transport/rendezvous/store.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

class StoreServer;

/// Resolves the name of a store's host, or throws a UsageError.
std::string address_of_store_host(const std::string& host);

/// A group's store, as lists of records that are signed with the token, and the time that start-up
/// may take. One thread at a time may use it.
class GroupStore {
 public:
  /// This key has a record once a dynamic group meets here.
  static constexpr const char* kDynamicJobKey = "tensorcall/1/dynamic/job";

  /// Checks the addresses, and waits for the store's name to resolve. It opens nothing yet.
  explicit GroupStore(GroupConfig config);
  GroupStore(const GroupStore&) = delete;
  GroupStore& operator=(const GroupStore&) = delete;
  ~GroupStore();

  const GroupConfig& config() const { return config_; }
  /// The endpoint is empty if the store is a file.
  const Endpoint& server() const { return server_; }
  /// The address that the user asked this worker to listen on.
  const std::optional<std::string>& chosen_address() const { return chosen_address_; }
  /// Whether a store that is served here can be reached from other hosts too.
  bool serves_every_interface() const;
  /// Throws a UsageError if using the address needs a token, and there is none.
  void require_token_for(const std::string& address) const;

  /// Starts the store's server. A port that is taken is a UsageError.
  void serve();
  /// Opens the file, or waits for the server.
  void connect();
  void close();
  /// The client is null unless the store is open.
  const StorePtr& client() const { return store_; }

  /// Tells dynamic workers that a fixed group has this store. A server closes after start-up, so
  /// the UDP port of the same number stands in for as long as the descriptor is kept.
  Descriptor reserve();
  bool is_reserved() const;

  void append(const std::string& key, const Bytes& record);
  /// Replaces the list by one record.
  void set(const std::string& key, const Bytes& record);
  /// Returns the key's records, but for those that were signed with another token.
  std::vector<Bytes> read(const std::string& key);
  template <class T>
  std::vector<T> read_as(const std::string& key) {
    std::vector<T> values;
    for (Bytes& record : read(key)) {
      values.push_back(unpack<T>(std::move(record)));
    }
    return values;
  }
  /// Lets `change` work on the key's one record, or on a `T{}` if there is none, and stores the
  /// result. If another worker has changed the record meanwhile, it starts again.
  template <class T, class Change>
  void update(const std::string& key, Change change) {
    while (!try_to_update(key, [&](Bytes record) {
      T value = record.empty() ? T{} : unpack<T>(std::move(record));
      change(value);
      return pack(value);
    })) {
    }
  }
  bool saw_other_token() const { return saw_other_token_; }

  /// Repeats `attempt` until it returns true, and closes the store whenever that fails. Once the
  /// time is up, returns what the trouble was.
  std::optional<std::string> retry(c10::function_ref<bool()> attempt);
  /// Sleeps between two looks at the store, longer each time. Returns false once the time is up.
  bool back_off();
  /// Does the same, but where the store can say so, sleeps exactly until the key has a record.
  bool await(const std::string& key);
  /// Returns when a store that a worker serves has closed, or at the deadline.
  void await_hangup(Deadline deadline);
  /// Makes the pauses short again.
  void reset_backoff() { pause_ = {}; }
  Deadline deadline() const { return deadline_; }
  void set_deadline(Deadline deadline) { deadline_ = deadline; }
  [[noreturn]] void time_out(const std::string& reason) const;

 private:
  std::string wait_for_store_address() const;
  bool may_leave_loopback() const;
  std::vector<uint8_t> sign(const std::string& key, const Bytes& record) const;
  std::vector<Bytes> verified_records(const std::string& key, Bytes value);
  bool try_to_update(const std::string& key, c10::function_ref<Bytes(Bytes)> change);
  std::string describe_other_token() const;

  const GroupConfig config_;
  Deadline deadline_;
  const std::optional<std::string> chosen_address_;
  Duration pause_ = {};
  Endpoint server_;
  /// It is made once the addresses have been checked, whose errors say more.
  std::optional<Signer> signer_;
  std::unique_ptr<StoreServer> served_;
  StorePtr store_;
  bool saw_other_token_ = false;
  /// When to warn that the store has only another token's records.
  Deadline warn_at_ = kNoDeadline;
};

}  // namespace tensorcall::detail
