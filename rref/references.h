#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/rref/deadlock.h>
#include <tensorcall/rref/ledger.h>
#include <tensorcall/rref/owned_object.h>

namespace tensorcall::detail {

/// What the copies of an RRef share: one claim. Immutable, so any thread may use it.
class RefHandle {
 public:
  RefHandle(std::shared_ptr<Runtime> holder, const Claim& held, FuturePtr confirmation,
            std::shared_ptr<OwnedObject> local);
  RefHandle(const RefHandle&) = delete;
  RefHandle& operator=(const RefHandle&) = delete;
  ~RefHandle();

  const std::shared_ptr<Runtime>& agent() const { return agent_; }
  const Claim& claim() const { return claim_; }
  /// The future is done once the owner knows of the claim, and fails if the request to create the
  /// value does. It is null if the owner has always known.
  const FuturePtr& confirmed() const { return confirmed_; }
  /// Returns why the value will never exist, if that is known here.
  std::exception_ptr creation_error() const;
  /// Returns null except on the owner.
  const std::shared_ptr<OwnedObject>& object() const { return object_; }

 private:
  const std::shared_ptr<Runtime> agent_;
  const Claim claim_;
  const FuturePtr confirmed_;
  std::shared_ptr<OwnedObject> object_;
};

using RefHandlePtr = std::shared_ptr<const RefHandle>;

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
  References(Runtime& runtime, const Membership& members, Messenger& messenger, Server& server,
             Notices& notices, const DeadlockDetector& deadlocks, const ExceptionTypes& exceptions);

  const WorkerInfo& owner_of(const RefId& ref) const { return members_.info(ref.owner); }
  /// Returns a reference to a value that exists here.
  RefHandlePtr own(Value value);
  /// Returns a reference to a value that `owner` is about to be asked for. The caller must see to
  /// it that the handle's `confirmed()` completes.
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
  /// The caller must hold the lock. For a value that is gone, this makes an object that says so.
  std::shared_ptr<OwnedObject> object_of(const RefId& ref);
  std::shared_ptr<OwnedObject> find_object(const RefId& ref);
  void create(const RequestPtr& request, RefRequest kind);

  Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  Server& server_;
  Notices& notices_;
  const DeadlockDetector& deadlocks_;
  const ObjectHost host_;

  mutable std::mutex mutex_;
  Ledger ledger_;
  std::map<RefId, std::shared_ptr<OwnedObject>> objects_;
  std::map<Claim, FuturePtr> unconfirmed_;
  bool released_ = false;
};

}  // namespace tensorcall::detail
