#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/callee.h>
#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/rref/deadlock.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

RefHandle::RefHandle(std::shared_ptr<AgentCore> holder, const Claim& held, FuturePtr confirmation,
                     std::shared_ptr<OwnedObject> local)
    : agent_(std::move(holder)),
      claim_(held),
      confirmed_(std::move(confirmation)),
      object_(std::move(local)) {}

RefHandle::~RefHandle() {
  if (agent_->fork_guard().inherited()) {
    std::construct_at(&object_);  // The value, and the claim on it, are the parent's to end.
    return;
  }
  object_.reset();  // First, so that the table's pointer is the last, and dies on the pool.
  agent_->service<References>().drop(claim_);
}

std::exception_ptr RefHandle::creation_error() const {
  return confirmed_ && confirmed_->done() ? confirmed_->error() : nullptr;
}

References::References(AgentCore& agent) : agent_(agent), ledger_(agent.rank()) {}

template <class Change>
void References::update(Change change) {
  std::vector<FuturePtr> settled;
  std::vector<std::shared_ptr<OwnedObject>> stillborn;
  std::vector<std::shared_ptr<OwnedObject>> freed;
  std::unique_lock lock(mutex_);
  change();
  const Ledger::Effects effects = ledger_.take_effects();
  for (const Claim& claim : effects.settled) {
    if (auto node = unconfirmed_.extract(claim)) {
      settled.push_back(std::move(node.mapped()));
    }
  }
  for (const RefId& ref : effects.stillborn) {
    auto& object = objects_[ref];
    object = object ? object : std::make_shared<OwnedObject>(agent_, ref);
    stillborn.push_back(object);
  }
  for (const RefId& ref : effects.freed) {
    if (auto node = objects_.extract(ref)) {
      freed.push_back(std::move(node.mapped()));
    }
  }
  lock.unlock();

  for (const auto& [to, notice] : effects.notices) {
    const bool only_frees =
        notice.kind == RefNotice::Kind::Release || notice.kind == RefNotice::Kind::Accept;
    agent_.service<Notices>().post(to, kService, pack(notice),
                                   only_frees ? Notices::Urgency::Soon : Notices::Urgency::Now);
  }
  for (const FuturePtr& confirmation : settled) {
    confirmation->set_value({});
  }
  for (size_t i = 0; i < stillborn.size(); ++i) {
    const Rank creator = effects.stillborn[i].creator;
    const Membership& members = agent_.members();
    stillborn[i]->finish_creation(
        members.is_lost(creator)
            ? members.failure_from_loss(creator)
            : Failure{ErrorKind::Timeout, "the request of " + members.name(creator) + " timed out"},
        kCreation);
  }
  if (!freed.empty()) {
    agent_.run_on_pool([freed = std::move(freed)] {});
  }
}

std::shared_ptr<OwnedObject> References::object_of(const RefId& ref) {
  if (const auto found = objects_.find(ref); found != objects_.end()) {
    return found->second;
  }
  auto object = std::make_shared<OwnedObject>(agent_, ref);
  if (agent_.stopped()) {
    object->finish_creation(Failure{ErrorKind::Cancelled, "its owner has stopped"}, kCreation);
  } else if (!ledger_.expect(ref)) {
    object->finish_creation(
        Failure{ErrorKind::PeerLost, "it was freed, because a worker that passed it on was lost"},
        "finding a referenced value");
  } else {
    objects_[ref] = object;
  }
  return object;
}

std::shared_ptr<OwnedObject> References::find_object(const RefId& ref) {
  agent_.check_member(ref.creator);
  const std::scoped_lock lock(mutex_);
  return object_of(ref);
}

RefHandlePtr References::own(Value value) {
  agent_.check_running();
  RefHandlePtr handle = expect_on(agent_.rank());
  update([&] { ledger_.admit(handle->claim().ref); });
  handle->object()->finish_creation(std::move(value), kCreation);
  handle->confirmed()->set_value({});
  return handle;
}

RefHandlePtr References::expect_on(Rank owner) {
  Claim claim;
  std::shared_ptr<OwnedObject> object;
  update([&] {
    claim = ledger_.create(owner);
    object = owner == agent_.rank() ? object_of(claim.ref) : nullptr;
  });
  auto confirmed = std::make_shared<FutureState>();
  // The state is alive whenever it runs its callbacks.
  confirmed->on_done([agent = agent_.shared_from_this(), claim, state = confirmed.get()] {
    auto& self = agent->service<References>();
    self.update(
        [&] { state->error() ? self.ledger_.abandon(claim) : self.ledger_.confirm(claim); });
  });
  return std::make_shared<RefHandle>(agent_.shared_from_this(), claim, confirmed, object);
}

void References::drop(const Claim& claim) {
  update([&] { ledger_.drop(claim); });
}

void References::on_message(Inbound message) {
  const auto kind = static_cast<RefRequest>(message.in.header().kind);
  if (kind == RefRequest::DeadlockProbe) {
    on_deadlock_probe(agent_, std::move(message));
    return;
  }
  const auto request = std::make_shared<Request>(agent_, std::move(message));
  switch (kind) {
    case RefRequest::Create:
    case RefRequest::CreateByMethod:
      return create(request, kind);
    case RefRequest::CallMethod:
      return find_object(request->arguments().read<RefId>())
          ->call_method(request, [request](Result result) { request->reply(std::move(result)); });
    case RefRequest::Fetch:
      return find_object(request->arguments().read<RefId>())->fetch(request);
    default:
      Reader::fail("it is of an unknown kind");
  }
}

void References::create(const RequestPtr& request, RefRequest kind) {
  Reader& in = request->arguments();
  const auto ref = in.read<RefId>();
  agent_.check_member(ref.creator);
  auto operation = in.read<std::string>();
  auto signature = in.read<std::string>();
  const auto source = kind == RefRequest::CreateByMethod ? find_object(in.read<RefId>()) : nullptr;
  std::shared_ptr<OwnedObject> object;
  update([&] {
    object = object_of(ref);
    if (!ledger_.admit(ref)) {
      object.reset();
    }
  });
  if (!object) {
    return;  // Its creator has given up.
  }
  request->outlive_caller();  // The timeout was for the delivery, not for the work.
  object->created()->set_awaited(request->scope().cancellation);
  request->scope().turn = object->turnstile().construction_token();
  auto finish = [object, operation = std::move(operation),
                 signature = std::move(signature)](Result result) {
    const auto* failure = std::get_if<Failure>(&result);
    const bool is_mismatch = failure != nullptr && failure->kind == ErrorKind::Protocol;
    object->finish_creation(std::move(result), is_mismatch ? operation + signature : operation);
  };
  if (source) {
    source->call_method(request, std::move(finish));
  } else {
    agent_.service<Callee>().serve(request, std::move(finish));
  }
  request->acknowledge();
}

void References::on_notice(Rank from, Reader& in) {
  const auto notice = unpack<RefNotice>(in);
  agent_.check_member(notice.claim.ref.creator);
  update([&] { ledger_.receive(from, notice); });
}

Bytes References::attach(Writer& out, Rank to, const CallScope& /*scope*/) {
  const auto* attachment = out.attachments().find<RefAttachment>();
  if (attachment == nullptr) {
    return {};
  }
  for (const RefHandlePtr& handle : attachment->handles) {
    if (handle->agent().get() != &agent_) {
      handle->agent()->check_running();
      throw UsageError("this reference belongs to the agent of " +
                       handle->agent()->members().self().name + ", and only that can send it");
    }
    if (const auto error = handle->creation_error()) {
      std::rethrow_exception(error);
    }
  }
  std::vector<Ticket> tickets;
  update([&] {
    for (const RefHandlePtr& handle : attachment->handles) {
      tickets.push_back(ledger_.share(handle->claim(), to));
    }
  });
  return pack(tickets);
}

void References::detach(Reader& section, Inbound& message) {
  auto& handles = message.in.attachments().find_or_add<RefAttachment>().handles;
  std::vector<FuturePtr> confirmations;
  for (const Ticket& ticket : unpack<std::vector<Ticket>>(section)) {
    const RefId& ref = ticket.claim.ref;
    agent_.check_member(ref.owner);
    agent_.check_member(ref.creator);
    const bool is_mine = ref.owner == agent_.rank();
    const FuturePtr confirmed =
        ticket.confirmed || is_mine ? nullptr : std::make_shared<FutureState>();
    std::shared_ptr<OwnedObject> object;
    update([&] {
      if (confirmed) {
        unconfirmed_[ticket.claim] = confirmed;
        confirmations.push_back(confirmed);
      }
      ledger_.adopt(ticket, message.from);
      object = is_mine ? object_of(ref) : nullptr;
    });
    handles.push_back(
        std::make_shared<RefHandle>(agent_.shared_from_this(), ticket.claim, confirmed, object));
  }
  if (!confirmations.empty()) {
    message.gate = when_all(confirmations);
  }
}

void References::on_peer_lost(Rank peer) {
  update([&] { ledger_.lose(peer); });
}

void References::on_stop() {
  std::unique_lock lock(mutex_);
  const auto unconfirmed = std::exchange(unconfirmed_, {});
  const auto objects = objects_;
  lock.unlock();
  for (const auto& [claim, confirmation] : unconfirmed) {
    confirmation->set_value({});
  }
  for (const auto& [ref, object] : objects) {
    object->finish_creation(Failure{ErrorKind::Cancelled, "its owner has stopped"}, kCreation);
  }
}

void References::release() {
  std::unique_lock lock(mutex_);
  released_ = true;
  const auto objects = std::exchange(objects_, {});
  lock.unlock();
}

bool References::idle() const {
  // Whoever leaves a dynamic group takes its claims along, so none may still stand in for another.
  const std::scoped_lock lock(mutex_);
  return !agent_.members().dynamic() || !ledger_.stands_in_for_others();
}

void References::add_stats(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.owned_rrefs = released_ ? 0 : ledger_.owned();
  stats.held_rrefs = released_ ? 0 : ledger_.held();
}

}  // namespace tensorcall::detail
