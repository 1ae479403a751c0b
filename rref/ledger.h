#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <tensorcall/agent/calls/serial_set.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Names a value. A creator numbers the values that it makes on each owner 1, 2, 3...
struct RefId {
  Rank owner = 0;
  Rank creator = 0;
  uint64_t serial = 0;
  friend auto operator<=>(const RefId&, const RefId&) = default;
};

/// One worker's claim on a value. Each time a reference is sent, the receiver gets a new one.
struct Claim {
  RefId ref;
  /// This and `serial` tell the value's claims apart. The creator's own has serial 0.
  Rank maker = 0;
  uint64_t serial = 0;
  friend auto operator<=>(const Claim&, const Claim&) = default;
};

/// A reference in a message.
struct SentClaim {
  Claim claim;
  /// The owner knows of the claim already, being the sender.
  bool confirmed = false;
};

/// The kinds of message that go to a value's owner.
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

struct RefNotice {
  enum class Kind : uint8_t {
    /// Holder to owner: I got this claim from somebody else.
    Register,
    /// Owner to holder: I know of it.
    Confirm,
    /// Holder to the worker that sent it: the owner knows, so yours need not stand in any more.
    Accept,
    /// Holder to owner: I am done with it.
    Release,
    /// Creator to owner: if the request to create it has not come by now, it never will.
    Abandon,
  };
  Kind kind;
  Claim claim;
};

/// One worker's side of the reference protocol: a state machine with no thread, lock or network.
/// Notices must arrive exactly once, and may arrive in any order.
///
/// The owner lists a value's claims, and frees it when none is left. That is safe because of two
/// rules. A holder releases a claim only after the owner has confirmed it, so a release never
/// overtakes its registration. And it does so only after every claim made from it is confirmed too,
/// so a claim that the owner has not heard of always has an ancestor that it has.
///
/// The creator's claim counts from the moment that the owner first hears of the value, by whatever
/// message.
class Ledger {
 public:
  /// What the caller must do as a result.
  struct Effects {
    std::vector<std::pair<Rank, RefNotice>> notices;
    /// Claims held here that need not wait for their owner any longer.
    std::vector<Claim> settled;
    /// Values owned here that will never be created.
    std::vector<RefId> never_created;
    std::vector<RefId> freed;
  };

  explicit Ledger(Rank self) : self_(self) {}

  // As a holder.

  /// The claim on a value that `owner` is about to be asked to create.
  Claim create(Rank owner);
  /// The owner has acknowledged that request.
  void confirm(const Claim& claim);
  /// It has not, in time.
  void abandon(const Claim& claim);
  SentClaim share(const Claim& claim, Rank to);
  void adopt(const SentClaim& sent, Rank from);
  void drop(const Claim& claim);

  // As an owner.

  /// A request to create the value has come. Returns false if it comes too late.
  bool admit(const RefId& ref);
  /// Something needs the value. Returns whether it exists or still may.
  bool expect(const RefId& ref);

  void receive(Rank from, const RefNotice& notice);
  void lose(Rank peer);

  Effects take_effects() { return std::exchange(effects_, {}); }
  /// Returns whether a claim made here is yet to be confirmed by its owner.
  bool stands_in_for_others() const { return !unconfirmed_children_.empty(); }
  size_t owned() const { return owned_.size(); }
  size_t held() const { return held_.size(); }

 private:
  struct Held {
    bool confirmed = false;
    bool dropped = false;
    int unconfirmed_children = 0;
    /// This worker is told once the claim is confirmed.
    std::optional<Rank> sender = {};
  };

  struct Child {
    Claim parent;
    Rank holder;
  };

  void send(Rank to, RefNotice::Kind kind, const Claim& claim);
  void accept(const Claim& child);
  void release_if_unused(const Claim& claim);
  void forget(const Claim& claim);
  void fail_creation(const RefId& ref);

  const Rank self_;
  std::set<Rank> lost_;
  Effects effects_;

  std::map<Rank, uint64_t> created_on_;
  uint64_t shared_ = 0;
  std::map<Claim, Held> held_;
  std::map<Claim, Child> unconfirmed_children_;

  /// This lists each value's claims, and who holds them.
  std::map<RefId, std::map<Claim, Rank>> owned_;
  /// Each creator's serials tell a value that is gone from one that is yet to come.
  std::map<Rank, SerialSet> admitted_;
};

}  // namespace tensorcall::detail
