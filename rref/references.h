#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/service.h>
#include <tensorcall/rref/handle.h>
#include <tensorcall/rref/ledger.h>
#include <tensorcall/rref/owned_object.h>

namespace tensorcall::detail {

/// How errors name it.
inline constexpr const char* kCreation = "the creation of a referenced value";

enum class RefRequest : uint8_t {
  /// Keep the result of a function or constructor.
  Create,
  /// Keep the result of a method.
  CreateByMethod,
  CallMethod,
  Fetch,
  /// This alone is no request, and gets no reply. See deadlock.h.
  DeadlockProbe,
};

/// What the copies of an RRef share: one claim. Immutable, so any thread may use it.
class RefHandle {
 public:
  RefHandle(std::shared_ptr<AgentCore> holder, const Claim& held, FuturePtr confirmation,
            std::shared_ptr<OwnedObject> local);
  RefHandle(const RefHandle&) = delete;
  RefHandle& operator=(const RefHandle&) = delete;
  ~RefHandle();

  const std::shared_ptr<AgentCore>& agent() const { return agent_; }
  const Claim& claim() const { return claim_; }
  /// Done once the owner knows of the claim, or failed if the request to create the value did.
  /// Null if the owner always has known.
  const FuturePtr& confirmed() const { return confirmed_; }
  /// Why the value will never exist, if that is known here.
  std::exception_ptr creation_error() const;
  /// Null except on the owner.
  const std::shared_ptr<OwnedObject>& object() const { return object_; }

 private:
  const std::shared_ptr<AgentCore> agent_;
  const Claim claim_;
  const FuturePtr confirmed_;
  std::shared_ptr<OwnedObject> object_;
};

/// The references among a message's values. A codec writes only an index into this list.
struct RefAttachment final : Attachment {
  static constexpr ServiceId kService = ServiceId::RRef;
  std::vector<RefHandlePtr> handles;
};

/// Joins the ledger to the agent, and keeps the values that this worker owns.
///
/// Any thread may call any method. `mutex_` guards the ledger and the tables. Nothing is sent,
/// completed or destroyed under it.
class References final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::RRef;

  explicit References(AgentCore& agent);

  /// A reference to a value that exists here.
  RefHandlePtr own(Value value);
  /// A reference to a value that `owner` is about to be asked for. The caller must see to it that
  /// the handle's `confirmed()` completes.
  RefHandlePtr expect_on(Rank owner);
  void drop(const Claim& claim);

  void on_message(Inbound message) override;
  void on_notice(Rank from, Reader& in) override;
  Bytes attach(Writer& out, Rank to, const CallScope& scope) override;
  void detach(Reader& section, Inbound& message) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void release() override;
  bool idle() const override;
  void add_stats(Stats& stats) const override;

 private:
  /// Changes the ledger under the lock, then carries out the effects without it.
  template <class Change>
  void update(Change change);
  /// Needs the lock. For a value that is gone, this makes an object that says so.
  std::shared_ptr<OwnedObject> object_of(const RefId& ref);
  std::shared_ptr<OwnedObject> find_object(const RefId& ref);
  void create(const RequestPtr& request, RefRequest kind);

  AgentCore& agent_;
  mutable std::mutex mutex_;
  Ledger ledger_;
  std::map<RefId, std::shared_ptr<OwnedObject>> objects_;
  std::map<Claim, FuturePtr> unconfirmed_;
  bool released_ = false;
};

}  // namespace tensorcall::detail
