#include <algorithm>
#include <list>
#include <set>

#include <c10/util/ScopeExit.h>

#include <tensorcall/rref/handle.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

const RefHandle& checked(const RefHandlePtr& handle) {
  if (!handle) {
    throw_empty_handle("RRef");
  }
  handle->agent()->fork_guard().check("RRef");
  return *handle;
}

Call begin_request(const RefTarget& ref, RefRequest kind, const FunctionInfo& operation,
                   CallStyle style) {
  const RefHandle& handle = checked(ref.handle);
  if (const auto error = handle.creation_error()) {
    std::rethrow_exception(error);
  }
  const RefId& id = handle.claim().ref;
  Header header = make_header(ServiceId::RRef, kind);
  header.lane = lane_of(id);
  return {handle.agent(), Destination{id.owner, ref.timeout}, header, operation, style};
}

OwnedObject& owned_object(const RefHandlePtr& handle) {
  if (!is_owned_here(handle)) {
    const std::string& owner = owner_of(handle).name;
    throw UsageError("the value lives on " + owner + ", so it cannot be used in place on " +
                         handle->agent()->name() + "; to_here() fetches a copy",
                     owner);
  }
  return *handle->object();
}

Duration timeout_of(const RefTarget& ref) {
  return ref.timeout.value_or(ref.handle->agent()->rpc_timeout());
}

TimeoutError local_timeout(const RefTarget& ref, const std::string& awaited) {
  const std::string& owner = owner_of(ref.handle).name;
  return TimeoutError("timed out after " + to_text(timeout_of(ref)) + " on " + owner +
                          ", waiting for a referenced value " + awaited,
                      owner);
}

Turn wait_for_turn(const RefTarget& ref, ObjectLock& lock, const CallChain& chain) {
  auto turn = lock.wait_for_turn(chain, deadline_after(timeout_of(ref)));
  if (!turn) {
    throw local_timeout(ref, "to exist and be free");
  }
  return std::move(*turn);
}

}  // namespace

RefHandlePtr make_local_ref(Runtime& agent, Value value) {
  if (!value.object) {
    throw UsageError("make_rref was given a null pointer");
  }
  RefHandlePtr handle = agent.references().own(std::move(value));
  handle->object()->set_maker(scope_for(handle->agent()).object);
  return handle;
}

RefHandlePtr make_part_ref(const RefHandlePtr& whole, Value part) {
  RefHandlePtr handle = make_local_ref(*checked(whole).agent(), std::move(part));
  handle->object()->take_turns_at(owned_object(whole));
  return handle;
}

const WorkerInfo& owner_of(const RefHandlePtr& handle) {
  return checked(handle).agent()->references().owner_of(handle->claim().ref);
}

bool is_owned_here(const RefHandlePtr& handle) {
  return checked(handle).object() != nullptr;
}

bool is_confirmed(const RefHandlePtr& handle) {
  const FuturePtr& confirmed = checked(handle).confirmed();
  return !confirmed || (confirmed->done() && !confirmed->error());
}

bool refer_to_same_value(const RefHandlePtr& a, const RefHandlePtr& b) {
  return a == b || (a && b && a->agent() == b->agent() && a->claim().ref == b->claim().ref);
}

void* local_object(const RefTarget& ref, const std::type_info& type) {
  const OwnedObject& object = owned_object(ref.handle);
  FutureState& created = *object.created();
  if (!created.done() && !created.wait_until(deadline_after(timeout_of(ref)), /*is_needed=*/true)) {
    throw local_timeout(ref, "to exist");
  }
  return object.value_of_type(type).object.get();
}

void with_local_object(const RefTarget& ref, const std::type_info& type,
                       c10::function_ref<void(void*)> use) {
  ObjectLock& lock = owned_object(ref.handle).lock();
  if (lock.is_held_by_this_thread()) {
    use(local_object(ref, type));
    return;
  }
  CallScope scope = scope_for(ref.handle->agent());
  const TurnGuard guard(wait_for_turn(ref, lock, scope.chain));
  guard.extend(scope);
  const ScopeGuard in_scope(std::move(scope));
  use(local_object(ref, type));
}

void with_local_turns(const std::vector<RefHandlePtr>& refs, c10::function_ref<void()> use) {
  std::set<std::shared_ptr<ObjectLock>> distinct;
  for (const RefHandlePtr& ref : refs) {
    OwnedObject& object = owned_object(ref);
    distinct.insert({object.shared_lock(), object.maker()});
  }
  std::erase_if(distinct, [](const auto& one) { return !one || one->is_held_by_this_thread(); });
  if (distinct.empty()) {
    return use();
  }
  std::vector wanted(distinct.begin(), distinct.end());
  const RefTarget any{refs.front(), refs.front()->agent()->rpc_timeout()};
  const CallChain chain = scope_for(any.handle->agent()).chain;
  const Deadline deadline = deadline_after(timeout_of(any));

  // A method at one of the objects may be calling another whose turn this thread has. So the
  // thread waits only briefly while it has any, and then gives all up and starts with the busy one.
  for (Duration patience = std::chrono::milliseconds(20); Clock::now() < deadline; patience *= 2) {
    std::list<TurnGuard> held;
    const auto release = c10::make_scope_exit([&] {
      while (!held.empty()) {
        held.pop_back();
      }
    });
    const auto busy = std::ranges::find_if(wanted, [&](const auto& one) {
      const Deadline limit = held.empty() ? deadline : std::min(deadline, deadline_after(patience));
      auto turn = one->wait_for_turn(chain, limit, /*is_needed=*/held.empty());
      if (turn) {
        held.emplace_back(std::move(*turn));
      }
      return !turn;
    });
    if (busy == wanted.end()) {
      return use();
    }
    std::ranges::rotate(wanted, busy);
  }
  throw local_timeout(any, "to be free");
}

FuturePtr fetch(const RefTarget& ref, const ValueType& type, Decoder decode) {
  if (is_owned_here(ref.handle)) {
    return ref.handle->object()->copy_async(type.id, scope_for(ref.handle->agent()).chain,
                                            timeout_of(ref));
  }
  return fetch_as(ref, type.wire_name(), decode);
}

FuturePtr fetch_as(const RefTarget& ref, const std::string& wire_name, Decoder decode) {
  Call call = begin_request(ref, RefRequest::Fetch, fetch_operation(), CallStyle::Async);
  call.arguments().write(ref.handle->claim().ref);
  call.arguments().write(wire_name);
  return std::move(call).send(decode, ref.handle);
}

Call begin_method_call(const RefTarget& ref, const FunctionInfo& method, CallStyle style) {
  Call call = begin_request(ref, RefRequest::CallMethod, method, style);
  call.arguments().write(ref.handle->claim().ref);
  call.name_handler(method);
  return call;
}

void write_ref(Writer& out, const RefHandlePtr& handle) {
  if (!handle) {
    out.write_size(0);
    return;
  }
  checked(handle);
  auto& handles = out.attachments().find_or_add<RefAttachment>().handles;
  handles.push_back(handle);
  out.write_size(handles.size());
}

RefHandlePtr read_ref(Reader& in) {
  const uint64_t number = in.read_size();
  if (number == 0) {
    return nullptr;
  }
  auto* attachment = in.attachments().find<RefAttachment>();
  if (attachment == nullptr || number > attachment->handles.size()) {
    Reader::fail("a reference is missing");
  }
  // Moved out, so that the message does not keep the value alive after its user is done.
  return std::move(attachment->handles[number - 1]);
}

Creation::Creation(const std::shared_ptr<Runtime>& agent, const Target& target,
                   const FunctionInfo& function)
    : call_(agent, target, make_header(ServiceId::RRef, RefRequest::Create), function,
            CallStyle::Async) {
  write_head(*agent, function);
}

Creation::Creation(const RefTarget& object, const FunctionInfo& method)
    : object_(object.handle),
      call_(begin_request(object, RefRequest::CreateByMethod, method, CallStyle::Async)) {
  write_head(*object_->agent(), method);
}

void Creation::write_head(Runtime& agent, const FunctionInfo& function) {
  result_ = agent.references().expect_on(call_.callee());
  Writer& out = arguments();
  out.message().can_wait = true;  // A fetch often follows.
  out.write(result_->claim().ref);
  // A failure is kept on the owner, and must make sense to whoever meets it there.
  out.write(function.name);
  out.write(function.signature);
  if (object_) {
    out.write(object_->claim().ref);
  }
  call_.name_handler(function);
}

Creation::~Creation() {
  if (result_) {
    result_->confirmed()->set_error(
        std::make_exception_ptr(CancelledError("the request was never sent")));
  }
}

RefHandlePtr Creation::send() && {
  const FuturePtr acknowledged = std::move(call_).send(&decode_value<void>, object_);
  acknowledged->on_done([acknowledged, confirmed = result_->confirmed(),
                         local = std::weak_ptr(result_->object()), owner = owner_of(result_).name] {
    if (const auto error = acknowledged->error()) {
      // Whoever meets this error is using the reference, and may not know where it came from.
      const Failure failure = Failure::raised(error);
      if (const auto object = local.lock()) {
        object->finish_creation(failure, kCreation);
      }
      confirmed->set_error(failure.to_exception(kCreation, owner));
    } else {
      confirmed->set_value({});
    }
  });
  return std::move(result_);
}

}  // namespace tensorcall::detail
