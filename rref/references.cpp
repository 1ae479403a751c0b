#include <tensorcall/rref/references.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

RefHandle::RefHandle(std::shared_ptr<Runtime> holder, const Claim& held, FuturePtr confirmation,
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
  agent_->references().drop(claim_);
}

std::exception_ptr RefHandle::creation_error() const {
  return confirmed_ && confirmed_->done() ? confirmed_->error() : nullptr;
}

References::References(Runtime& runtime, const Membership& members, Messenger& messenger,
                       Server& server, Notices& notices, const DeadlockDetector& deadlocks,
                       const ExceptionTypes& exceptions)
    : runtime_(runtime),
      members_(members),
      messenger_(messenger),
      server_(server),
      notices_(notices),
      deadlocks_(deadlocks),
      host_{runtime, server, exceptions, members.own_rank(),
            std::bind_front(&DeadlockDetector::search_from, &deadlocks)},
      ledger_(members.own_rank()) {}

template <class Change>
void References::update(Change change) {
  std::vector<FuturePtr> settled;
  std::vector<std::shared_ptr<OwnedObject>> never_created;
  std::vector<std::shared_ptr<OwnedObject>> freed;
  std::unique_lock lock(mutex_);
  change();
  const Ledger::Effects effects = ledger_.take_effects();
  for (const Claim& claim : effects.settled) {
    if (auto node = unconfirmed_.extract(claim)) {
      settled.push_back(std::move(node.mapped()));
    }
  }
  for (const RefId& ref : effects.never_created) {
    auto& object = objects_[ref];
    object = object ? object : std::make_shared<OwnedObject>(host_, ref);
    never_created.push_back(object);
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
    notices_.post(to, ServiceId::RRef, pack(notice),
                  only_frees ? Notices::Urgency::Soon : Notices::Urgency::Now);
  }
  for (const FuturePtr& confirmation : settled) {
    confirmation->set_value({});
  }
  for (size_t i = 0; i < never_created.size(); ++i) {
    const Rank creator = effects.never_created[i].creator;
    never_created[i]->finish_creation(
        members_.is_lost(creator)
            ? members_.failure_from_loss(creator)
            : Failure{ErrorKind::Timeout,
                      "the request of " + members_.name(creator) + " timed out"},
        kCreation);
  }
  if (!freed.empty()) {
    run_on_pool(runtime_, [freed = std::move(freed)] {});
  }
}

std::shared_ptr<OwnedObject> References::object_of(const RefId& ref) {
  if (const auto found = objects_.find(ref); found != objects_.end()) {
    return found->second;
  }
  auto object = std::make_shared<OwnedObject>(host_, ref);
  if (runtime_.stopped()) {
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
  messenger_.check_member(ref.creator);
  const std::scoped_lock lock(mutex_);
  return object_of(ref);
}

RefHandlePtr References::own(Value value) {
  runtime_.check_running();
  RefHandlePtr handle = expect_on(members_.own_rank());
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
    object = owner == members_.own_rank() ? object_of(claim.ref) : nullptr;
  });
  auto confirmed = std::make_shared<FutureState>();
  // The state is alive whenever it runs its callbacks.
  confirmed->on_done([agent = runtime_.shared_from_this(), this, claim, state = confirmed.get()] {
    update([&] { state->error() ? ledger_.abandon(claim) : ledger_.confirm(claim); });
  });
  return std::make_shared<RefHandle>(runtime_.shared_from_this(), claim, confirmed, object);
}

void References::drop(const Claim& claim) {
  update([&] { ledger_.drop(claim); });
}

void References::on_message(Inbound message) {
  const auto kind = static_cast<RefRequest>(message.in.header().kind);
  if (kind == RefRequest::DeadlockProbe) {
    deadlocks_.on_probe(std::move(message));
    return;
  }
  const auto request = server_.open(std::move(message));
  switch (kind) {
    case RefRequest::Create:
    case RefRequest::CreateByMethod:
      return create(request, kind);
    case RefRequest::CallMethod:
      return find_object(request->arguments().read<RefId>())
          ->call_method(request, [this, request](Result result) {
            server_.reply(*request, std::move(result));
          });
    case RefRequest::Fetch:
      return find_object(request->arguments().read<RefId>())->fetch(request);
    default:
      Reader::fail("it is of an unknown kind");
  }
}

void References::create(const RequestPtr& request, RefRequest kind) {
  Reader& in = request->arguments();
  const auto ref = in.read<RefId>();
  messenger_.check_member(ref.creator);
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
  server_.outlive_caller(*request);  // The timeout was for the delivery, not for the work.
  object->created()->set_awaited(request->scope().cancellation);
  request->scope().turn = object->lock().construction_token();
  auto finish = [object, operation = std::move(operation),
                 signature = std::move(signature)](Result result) {
    const auto* failure = std::get_if<Failure>(&result);
    const bool is_mismatch = failure != nullptr && failure->kind == ErrorKind::Protocol;
    object->finish_creation(std::move(result), is_mismatch ? operation + signature : operation);
  };
  if (source) {
    source->call_method(request, std::move(finish));
  } else {
    server_.serve(request, std::move(finish));
  }
  server_.acknowledge(*request);
}

void References::on_notice(Rank from, Reader& in) {
  const auto notice = unpack<RefNotice>(in);
  messenger_.check_member(notice.claim.ref.creator);
  update([&] { ledger_.receive(from, notice); });
}

Bytes References::attach(Writer& out, Rank to, const CallScope& /*scope*/) {
  const auto* attachment = out.attachments().find<RefAttachment>();
  if (attachment == nullptr) {
    return {};
  }
  for (const RefHandlePtr& handle : attachment->handles) {
    if (handle->agent().get() != &runtime_) {
      handle->agent()->check_running();
      throw UsageError("this reference belongs to the agent of " + handle->agent()->name() +
                       ", and only that can send it");
    }
    if (const auto error = handle->creation_error()) {
      std::rethrow_exception(error);
    }
  }
  std::vector<SentClaim> claims;
  update([&] {
    for (const RefHandlePtr& handle : attachment->handles) {
      claims.push_back(ledger_.share(handle->claim(), to));
    }
  });
  return pack(claims);
}

void References::detach(Reader& section, Inbound& message) {
  auto& handles = message.in.attachments().find_or_add<RefAttachment>().handles;
  std::vector<FuturePtr> confirmations;
  for (const SentClaim& sent : unpack<std::vector<SentClaim>>(section)) {
    const RefId& ref = sent.claim.ref;
    messenger_.check_member(ref.owner);
    messenger_.check_member(ref.creator);
    const bool is_mine = ref.owner == members_.own_rank();
    const FuturePtr confirmed =
        sent.confirmed || is_mine ? nullptr : std::make_shared<FutureState>();
    std::shared_ptr<OwnedObject> object;
    update([&] {
      if (confirmed) {
        unconfirmed_[sent.claim] = confirmed;
        confirmations.push_back(confirmed);
      }
      ledger_.adopt(sent, message.from);
      object = is_mine ? object_of(ref) : nullptr;
    });
    handles.push_back(
        std::make_shared<RefHandle>(runtime_.shared_from_this(), sent.claim, confirmed, object));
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
  return !members_.dynamic() || !ledger_.stands_in_for_others();
}

void References::add_stats(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.owned_rrefs = released_ ? 0 : ledger_.owned();
  stats.held_rrefs = released_ ? 0 : ledger_.held();
}

}  // namespace tensorcall::detail
