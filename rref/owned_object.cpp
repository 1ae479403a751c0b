#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/caller.h>
#include <tensorcall/rref/owned_object.h>
#include <tensorcall/wire/hash.h>

namespace tensorcall::detail {

uint64_t lane_of(const RefId& ref) {
  static_assert(std::has_unique_object_representations_v<RefId>);
  // Two values that share a lane only wait for each other's large arguments.
  return stable_hash({reinterpret_cast<const char*>(&ref), sizeof ref}) | uint64_t{1} << 63U;
}

const FunctionInfo& fetch_operation() {
  static const auto& operation = *new FunctionInfo("to_here");
  return operation;
}

OwnedObject::OwnedObject(AgentCore& agent, const RefId& ref)
    : agent_(agent),
      turnstile_(std::make_shared<Turnstile>(static_cast<uint32_t>(lane_of(ref)), created_)) {}

void OwnedObject::finish_creation(Result result, const std::string& operation) {
  if (auto* value = std::get_if<Value>(&result)) {
    created_->set_value(std::move(*value));
  } else {
    created_->set_error(
        std::get<Failure>(result).to_exception(operation, agent_.members().self().name));
  }
}

const Value& OwnedObject::value_of_type(const std::type_info& type) const {
  const Value& value = created_->value();
  if (value.type->id != type) {
    throw ProtocolError("the referenced value has another type: " + value.type->wire_name());
  }
  return value;
}

Result OwnedObject::value() const {
  if (const auto error = created_->error()) {
    return Failure::raised(error);
  }
  return created_->value();
}

void OwnedObject::take_turn(const CallChain& chain, const FuturePtr& gate,
                            std::function<void(const CallChain&)> work) {
  turnstile_->enter(
      chain, gate,
      [agent = agent_.shared_from_this(), work = std::move(work)](Turnstile::Turn turn) mutable {
        agent->pool().submit([turn = std::move(turn), work = std::move(work)]() mutable {
          const Turnstile::Holding holding(std::move(turn));
          work(holding.chain());
        });
      });
}

void OwnedObject::call_method(const RequestPtr& request, std::function<void(Result)> finish) {
  const auto unknown = request->find_handler();
  if (unknown) {
    finish(*unknown);
    return;
  }
  auto run = [self = shared_from_this(), request,
              finish = std::move(finish)](const CallChain& chain) mutable {
    Result object = self->value();
    if (const auto* value = std::get_if<Value>(&object)) {
      request->scope().chain = chain;
      request->run(*value, std::move(finish));
    } else {
      finish(std::move(object));
    }
  };
  if (request->handler().kind != Handler::Kind::ConcurrentMethod) {
    take_turn(request->scope().chain, request->gate(), std::move(run));
    return;
  }
  created_->on_done([request, run = std::move(run)]() mutable {
    submit_after(
        *request->scope().agent, request->gate(),
        [request, run = std::move(run)]() mutable { run(CallChain(request->scope().chain)); });
  });
}

void OwnedObject::fetch(const RequestPtr& request) {
  request->count_as(fetch_operation());
  auto wanted = request->arguments().read<std::string>();
  take_turn(request->scope().chain, nullptr,
            [self = shared_from_this(), request, wanted = std::move(wanted)](const CallChain&) {
              request->count_as_started();
              Result result = self->value();
              if (auto obstacle = request->obstacle()) {
                result = std::move(*obstacle);
              } else if (const auto* value = std::get_if<Value>(&result);
                         value != nullptr && value->type->wire_name() != wanted) {
                result = Failure{ErrorKind::Protocol,
                                 "the value is " + value->type->wire_name() + ", not " + wanted};
              }
              request->reply(std::move(result));
            });
}

FuturePtr OwnedObject::copy_async(const std::type_info& type, const CallChain& chain,
                                  Duration timeout) {
  auto copy = std::make_shared<FutureState>(agent_.shared_from_this());
  const Timers::Id timer = agent_.timers().schedule(deadline_after(timeout), [copy, timeout] {
    const NoUserCode timing;
    copy->set_error(timeout_after(timeout).to_exception(fetch_operation().name,
                                                        copy->agent()->members().self().name));
  });
  take_turn(chain, nullptr, [self = shared_from_this(), copy, timer, &type](const CallChain&) {
    self->agent_.timers().cancel(timer);
    try {
      copy->set_value(self->value_of_type(type).copy());
    } catch (...) {
      copy->set_error(std::current_exception());
    }
  });
  return copy;
}

}  // namespace tensorcall::detail
