#include <tensorcall/rref/ledger.h>

namespace tensorcall::detail {
namespace {

Claim creators_claim(const RefId& ref) {
  return {ref, ref.creator, 0};
}

template <class Map, class Predicate>
auto keys_where(const Map& map, Predicate predicate) {
  std::vector<typename Map::key_type> keys;
  for (const auto& [key, value] : map) {
    if (predicate(key, value)) {
      keys.push_back(key);
    }
  }
  return keys;
}

}  // namespace

Claim Ledger::create(Rank owner) {
  const Claim claim = creators_claim({owner, self_, ++created_on_[owner]});
  held_[claim] = {};
  return claim;
}

void Ledger::confirm(const Claim& claim) {
  const auto found = held_.find(claim);
  if (found == held_.end() || found->second.confirmed) {
    return;
  }
  found->second.confirmed = true;
  effects_.settled.push_back(claim);
  if (const auto sender = found->second.sender) {
    send(*sender, RefNotice::Kind::Accept, claim);
  }
  release_if_unused(claim);
}

void Ledger::abandon(const Claim& claim) {
  if (lost_.contains(claim.ref.owner)) {
    confirm(claim);
  } else {
    send(claim.ref.owner, RefNotice::Kind::Abandon, claim);
  }
}

SentClaim Ledger::share(const Claim& claim, Rank to) {
  const Claim child{claim.ref, self_, ++shared_};
  if (lost_.contains(to)) {
    return {child, false};
  }
  if (const auto owned = owned_.find(claim.ref); owned != owned_.end()) {
    owned->second[child] = to;
    return {child, true};
  }
  ++held_.at(claim).unconfirmed_children;
  unconfirmed_children_[child] = {claim, to};
  return {child, false};
}

void Ledger::adopt(const SentClaim& sent, Rank from) {
  const Claim& claim = sent.claim;
  if (sent.confirmed) {
    held_[claim] = {.confirmed = true};
    return;
  }
  held_[claim] = {.sender = from};
  if (lost_.contains(claim.ref.owner)) {
    confirm(claim);
  } else {
    send(claim.ref.owner, RefNotice::Kind::Register, claim);
  }
}

void Ledger::drop(const Claim& claim) {
  if (const auto found = held_.find(claim); found != held_.end()) {
    found->second.dropped = true;
    release_if_unused(claim);
  }
}

bool Ledger::admit(const RefId& ref) {
  return expect(ref) && admitted_[ref.creator].insert(ref.serial);
}

bool Ledger::expect(const RefId& ref) {
  if (owned_.contains(ref)) {
    return true;
  }
  if (ref.owner != self_ || lost_.contains(ref.creator) ||
      admitted_[ref.creator].contains(ref.serial)) {
    return false;
  }
  owned_[ref][creators_claim(ref)] = ref.creator;
  return true;
}

void Ledger::receive(Rank from, const RefNotice& notice) {
  const Claim& claim = notice.claim;
  switch (notice.kind) {
    case RefNotice::Kind::Register:
      // The value can be gone only if a holder died. The claim is confirmed even so, and its uses
      // fail.
      if (expect(claim.ref)) {
        owned_[claim.ref][claim] = from;
      }
      return send(from, RefNotice::Kind::Confirm, claim);
    case RefNotice::Kind::Confirm:
      return confirm(claim);
    case RefNotice::Kind::Accept:
      return accept(claim);
    case RefNotice::Kind::Release:
      return forget(claim);
    case RefNotice::Kind::Abandon:
      fail_creation(claim.ref);
      return send(from, RefNotice::Kind::Confirm, claim);
  }
}

void Ledger::lose(Rank peer) {
  lost_.insert(peer);
  for (const RefId& ref : keys_where(owned_, [](const RefId&, const auto&) { return true; })) {
    if (ref.creator == peer) {
      fail_creation(ref);
    }
    const auto is_theirs = [&](const Claim&, Rank holder) { return holder == peer; };
    for (const Claim& claim : keys_where(owned_.at(ref), is_theirs)) {
      forget(claim);
    }
  }
  const auto went_there = [&](const Claim&, const Child& child) { return child.holder == peer; };
  for (const Claim& child : keys_where(unconfirmed_children_, went_there)) {
    accept(child);
  }
  const auto lived_there = [&](const Claim& claim, const Held&) { return claim.ref.owner == peer; };
  for (const Claim& claim : keys_where(held_, lived_there)) {
    confirm(claim);
  }
}

void Ledger::send(Rank to, RefNotice::Kind kind, const Claim& claim) {
  if (to == self_) {
    receive(self_, {kind, claim});
  } else if (!lost_.contains(to)) {
    effects_.notices.emplace_back(to, RefNotice{kind, claim});
  }
}

void Ledger::accept(const Claim& child) {
  if (const auto node = unconfirmed_children_.extract(child)) {
    --held_.at(node.mapped().parent).unconfirmed_children;
    release_if_unused(node.mapped().parent);
  }
}

void Ledger::release_if_unused(const Claim& claim) {
  const Held& held = held_.at(claim);
  if (held.dropped && held.confirmed && held.unconfirmed_children == 0) {
    held_.erase(claim);
    send(claim.ref.owner, RefNotice::Kind::Release, claim);
  }
}

void Ledger::forget(const Claim& claim) {
  const auto owned = owned_.find(claim.ref);
  if (owned != owned_.end() && owned->second.erase(claim) != 0 && owned->second.empty()) {
    owned_.erase(owned);
    effects_.freed.push_back(claim.ref);
  }
}

void Ledger::fail_creation(const RefId& ref) {
  if (admit(ref)) {
    effects_.never_created.push_back(ref);
  }
}

}  // namespace tensorcall::detail
