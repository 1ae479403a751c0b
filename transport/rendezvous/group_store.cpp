#include <algorithm>
#include <system_error>
#include <thread>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/transport/rendezvous/group_store.h>
#include <tensorcall/transport/rendezvous/store_client.h>
#include <tensorcall/transport/rendezvous/store_server.h>

namespace tensorcall::detail {
namespace {

constexpr const char* kFixedKey = "tensorcall/1/fixed";

struct SignedRecord {
  Bytes record;
  Bytes signature;
};

std::string describe_unknown_host(const std::string& host) {
  return "the store's host '" + printable(host) + "' does not resolve";
}

}  // namespace

std::string address_of_store_host(const std::string& host) {
  const auto addresses = resolve(host);
  if (addresses.empty()) {
    throw UsageError(describe_unknown_host(host));
  }
  return addresses.front();
}

GroupStore::GroupStore(GroupConfig config)
    : config_(std::move(config)),
      deadline_(deadline_after(config_.timeout)),
      chosen_address_(config_.addressing.chosen_address()) {
  if (chosen_address_) {
    require_token_for(*chosen_address_);
  }
  if (!config_.store.is_file()) {
    server_ = {wait_for_store_address(), config_.store.port};
    // A launcher names its store by the host's outward address even if the job has only that host.
    if (!config_.store.hosted_by_launcher || !is_own_address(server_.address)) {
      require_token_for(server_.address);
    }
  }
  signer_ = config_.signer();
}

GroupStore::~GroupStore() = default;

// Kubernetes, for one, publishes a name only some time after its pod has started.
std::string GroupStore::wait_for_store_address() const {
  using namespace std::chrono_literals;
  constexpr Duration kFirstPause = 50ms;
  const std::string& host = config_.store.host;
  for (Duration pause = kFirstPause;; pause = std::min<Duration>(2 * pause, 1s)) {
    if (const auto addresses = resolve(host); !addresses.empty()) {
      return addresses.front();
    }
    if (Clock::now() >= deadline_) {
      time_out(describe_unknown_host(host));
    }
    if (pause == kFirstPause) {
      log_warning(config_.name, describe_unknown_host(host) + " yet, so start-up waits for it");
    }
    std::this_thread::sleep_until(std::min(deadline_, Clock::now() + pause));
  }
}

bool GroupStore::may_leave_loopback() const {
  return !config_.token.empty() || config_.allow_unauthenticated;
}

bool GroupStore::serves_every_interface() const {
  // A name can mean another address to other hosts. Here it often means 127.0.1.1.
  const std::string& host = config_.store.host;
  return host != server_.address && host != "localhost" && host.find(':') == std::string::npos &&
         may_leave_loopback();
}

void GroupStore::require_token_for(const std::string& address) const {
  if (!is_loopback(address) && !may_leave_loopback()) {
    throw UsageError(
        "this job reaches beyond loopback (" + address +
        "), so its workers need a shared secret: set TENSORCALL_TOKEN to the same value on all of "
        "them, or TENSORCALL_ALLOW_UNAUTHENTICATED=1 on a network that you trust");
  }
}

void GroupStore::serve() {
  const char* wildcard = server_.is_ipv6() ? "::" : "0.0.0.0";
  Descriptor listener;
  try {
    listener = listen_on({serves_every_interface() ? wildcard : server_.address, server_.port});
  } catch (const std::system_error& error) {
    throw UsageError("rank 0 cannot listen on " + server_.to_string() + ": " + error.what());
  }
  served_ = std::make_unique<StoreServer>(std::move(listener), *signer_,
                                          config_.most_strangers + config_.world_size);
  // Strangers can push a handshake out, but hardly several in a row.
  constexpr int kMostTries = 10;
  // A member of a dynamic group may take the store over long after its own start-up.
  const Deadline soon = Clock::now() + std::chrono::seconds(5);
  const Deadline deadline = config_.dynamic ? soon : std::max(deadline_, soon);
  const auto close_on_failure = c10::make_scope_exit([this] {
    if (!store_) {
      close();
    }
  });
  for (int tries = 1; !store_; ++tries) {
    try {
      store_ = reach_own_store(server_, *signer_, deadline);
    } catch (const c10::DistError&) {
      if (tries == kMostTries) {
        throw;
      }
    }
  }
}

void GroupStore::connect() try {
  if (config_.store.is_file()) {
    store_ = open_file_store(config_.store.path);
  } else if (config_.store.hosted_by_launcher) {
    store_ = reach_launchers_store(server_, deadline_);
  } else {
    store_ = reach_own_store(server_, *signer_, deadline_);
  }
} catch (const WrongToken&) {
  throw UsageError("rank 0 at " + config_.store.to_string() + " has another token" +
                   describe_other_token());
}

void GroupStore::close() {
  store_.reset();
  served_.reset();
}

std::string GroupStore::describe_other_token() const {
  return may_leave_loopback()
             ? ""
             : "; with no TENSORCALL_TOKEN, a job admits only one user's processes on one host";
}

Descriptor GroupStore::reserve() {
  set(kFixedKey, {});
  try {
    return config_.store.is_persistent() ? Descriptor() : bind_datagram_socket(server_);
  } catch (const std::system_error&) {
    return {};  // Most likely another fixed group has the port, which reserves it as well.
  }
}

bool GroupStore::is_reserved() const {
  try {
    if (!config_.store.is_persistent()) {
      bind_datagram_socket(server_, /*shared=*/true);
    }
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) {
      return true;
    }
  }
  return store_ && store_->check({kFixedKey});
}

std::vector<uint8_t> GroupStore::sign(const std::string& key, const Bytes& record) const {
  const Bytes bytes = pack(SignedRecord{record, signer_->sign(pack(std::pair(key, record)))});
  return {bytes.begin(), bytes.end()};
}

void GroupStore::append(const std::string& key, const Bytes& record) {
  store_->append(key, sign(key, record));
}

void GroupStore::set(const std::string& key, const Bytes& record) {
  store_->set(key, sign(key, record));
}

std::vector<Bytes> GroupStore::read(const std::string& key) {
  return verified_records(key, store_->check({key}) ? store_->get_to_str(key) : "");
}

bool GroupStore::try_to_update(const std::string& key, c10::function_ref<Bytes(Bytes)> change) {
  const std::vector<uint8_t> old = store_->check({key}) ? store_->get(key) : std::vector<uint8_t>();
  const std::vector<Bytes> records = verified_records(key, {old.begin(), old.end()});
  const std::vector<uint8_t> changed = sign(key, change(records.empty() ? "" : records.front()));
  return store_->compareSet(key, old, changed) == changed;
}

std::vector<Bytes> GroupStore::verified_records(const std::string& key, Bytes value) {
  std::vector<Bytes> records;
  for (Reader in(Message{{}, std::move(value)}); in.remaining() != 0;) {
    auto [record, signature] = in.read<SignedRecord>();
    if (signer_->verify(pack(std::pair(key, record)), signature)) {
      records.push_back(std::move(record));
    } else if (!std::exchange(saw_other_token_, true)) {
      // They may be those of an earlier run, which rank 0 is about to replace.
      warn_at_ = Clock::now() + std::chrono::seconds(10);
    }
  }
  return records;
}

std::optional<std::string> GroupStore::retry(c10::function_ref<bool()> attempt) {
  std::string trouble = "rank 0 did not answer";
  do {
    try {
      if (attempt()) {
        return std::nullopt;
      }
    } catch (const c10::DistError& error) {
      // The server may have been that of the previous group on this port, and about to close.
      trouble = std::string("the store failed: ") + error.what_without_backtrace();
      close();
    }
    if (Clock::now() >= warn_at_) {
      warn_at_ = kNoDeadline;
      log_warning(config_.name, "still waits at " + config_.store.to_string() +
                                    ", which has entries made with another token" +
                                    describe_other_token());
    }
  } while (back_off());
  return trouble;
}

bool GroupStore::back_off() {
  using namespace std::chrono_literals;
  // However large the group, its members look no more than 5,000 times a second between them.
  pause_ = std::clamp<Duration>(pause_ * 3 / 2, 500us,
                                std::max<Duration>(25ms, config_.world_size * 200us));
  std::this_thread::sleep_for(pause_);
  return Clock::now() < deadline_;
}

bool GroupStore::await(const std::string& key) {
  auto* const own = dynamic_cast<StoreClient*>(store_.get());
  return own != nullptr ? own->await(key, deadline_).has_value() : back_off();
}

void GroupStore::await_hangup(Deadline deadline) {
  if (auto* const own = dynamic_cast<StoreClient*>(store_.get())) {
    own->await_hangup(deadline);
  }
}

void GroupStore::time_out(const std::string& reason) const {
  throw TimeoutError(
      "start-up at " + config_.store.to_string() + " timed out after " + to_text(config_.timeout) +
      ": " + reason +
      (saw_other_token_ ? "; the store has entries made with another token" + describe_other_token()
                        : ""));
}

}  // namespace tensorcall::detail
