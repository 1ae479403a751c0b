#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/base/text.h>
#include <tensorcall/rref/owned_object.h>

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
      turnstile_(
          std::make_shared<Turnstile>(agent, static_cast<uint32_t>(lane_of(ref)), created_)) {}

void OwnedObject::finish_creation(Result result, const std::string& operation) {
  if (auto* value = std::get_if<Value>(&result)) {
    created_->set_value(std::move(*value));
  } else {
    created_->set_error(agent_.registry().exceptions().to_exception(
        std::get<Failure>(result), operation, agent_.members().self().name));
  }
  turnstile_->open();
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

void OwnedObject::take_turn(Entrant entrant, TaskOrigin origin,
                            std::function<void(const Holding&)> work) {
  entrant.admit = [agent = agent_.shared_from_this(), origin,
                   work = std::move(work)](Turn turn) mutable {
    agent->pool().submit([turn = std::move(turn),
                          work = std::move(work)]() mutable { work(Holding(std::move(turn))); },
                         origin);
  };
  turnstile_->enter(std::move(entrant));
}

void OwnedObject::queue_visit(const std::shared_ptr<Visit>& visit, bool returns) {
  Request& request = *visit->request;
  take_turn(
      {.name = &visit->name,
       .line = request.from(),
       .chain = request.scope().chain,
       .gate = returns ? nullptr : request.gate(),
       .returns = returns,
       .waiter = request.scope().cancellation,
       .refuse = [visit](Failure failure) { visit->conclude(std::move(failure)); }},
      request.origin(visit->kind), [self = shared_from_this(), visit](const Holding& holding) {
        // The caller's replies may have piled up while this waited for a thread.
        if (!holding.is_inside_another() &&
            !self->agent_.service<Windows>().has_room(visit->request->from(), Window::Replies)) {
          self->queue_visit(visit, /*returns=*/true);
          return;
        }
        holding.mark(visit->request->scope());
        visit->conclude(std::nullopt);
      });
}

void OwnedObject::run_method(Request& request, std::function<void(Result)> finish) const {
  Result object = value();
  if (const auto* value = std::get_if<Value>(&object)) {
    request.run(*value, std::move(finish));
  } else {
    finish(std::move(object));
  }
}

void OwnedObject::call_method(const RequestPtr& request, std::function<void(Result)> finish) {
  if (auto unknown = request->find_handler()) {
    finish(std::move(*unknown));
    return;
  }
  if (request->handler().kind == Handler::Kind::ConcurrentMethod) {
    request->scope().cancellation->set_awaited(created_);
    created_->on_done([self = shared_from_this(), request, finish = std::move(finish)]() mutable {
      submit_call(*request, [self, request, finish = std::move(finish)]() mutable {
        self->run_method(*request, std::move(finish));
      });
    });
    return;
  }
  auto conclude = [this, &request = *request,
                   finish = std::move(finish)](std::optional<Failure> refusal) mutable {
    refusal ? finish(std::move(*refusal)) : run_method(request, std::move(finish));
  };
  queue_visit(std::make_shared<Visit>(
      Visit{request, request->handler().info.name, TaskKind::Method, std::move(conclude)}));
}

void OwnedObject::fetch(const RequestPtr& request) {
  request->count_as(fetch_operation());
  auto conclude = [this, request, wanted = request->arguments().read<std::string>()](
                      std::optional<Failure> refusal) {
    request->count_as_started();
    Result result = refusal ? Result(std::move(*refusal)) : value();
    if (auto obstacle = request->obstacle()) {
      result = std::move(*obstacle);
    } else if (const auto* value = std::get_if<Value>(&result);
               value != nullptr && value->type->wire_name() != wanted) {
      result = Failure{ErrorKind::Protocol,
                       "the value is " + value->type->wire_name() + ", not " + wanted};
    }
    request->reply(std::move(result));
  };
  queue_visit(std::make_shared<Visit>(
      Visit{request, fetch_operation().name, TaskKind::Library, std::move(conclude)}));
}

FuturePtr OwnedObject::copy_async(const std::type_info& type, const CallChain& chain,
                                  Duration timeout) {
  auto copy = std::make_shared<FutureState>(agent_.shared_from_this());
  const auto fail = [copy](const Failure& failure) {
    const NoUserCode timing(*copy->agent());
    copy->set_error(
        failure.to_exception(fetch_operation().name, copy->agent()->members().self().name));
  };
  const Timers::Id timer = agent_.timers().schedule(
      deadline_after(timeout), [fail, timeout] { fail(timeout_after(timeout)); });
  take_turn({.name = &fetch_operation().name,
             .line = agent_.rank(),
             .chain = chain,
             .waiter = copy,
             .refuse = fail},
            {agent_.rank(), TaskKind::Library},
            [self = shared_from_this(), copy, timer, &type](const Holding&) {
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
