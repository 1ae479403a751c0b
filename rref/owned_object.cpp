#include <tensorcall/agent/calls/client.h>
#include <tensorcall/base/text.h>
#include <tensorcall/rref/owned_object.h>

namespace tensorcall::detail {
namespace {

/// Returns the value with the wire name of its type in front of it.
Value with_type_name(const Value& value) {
  static const ValueType labelled{typeid(Value), &cached_wire_name<void>,
                                  [](Writer& out, const void* object) {
                                    const auto& [inner, type] = *static_cast<const Value*>(object);
                                    out.write(type->wire_name());
                                    type->encode(out, inner.get());
                                  },
                                  nullptr};
  return value.type->encode == nullptr ? value : Value{std::make_shared<Value>(value), &labelled};
}

Result fetched_as(const Value& value, const std::string& wanted) try {
  if (wanted == kAnyType) {
    return with_type_name(value);
  }
  if (value.type->wire_name() == wanted) {
    return value;
  }
  if (value.type->foreign != nullptr) {
    return value.type->foreign->convert(value.object.get(), wanted);
  }
  throw ProtocolError("the value is " + value.type->wire_name() + ", not " + wanted);
} catch (const std::exception& error) {
  return Failure{ErrorKind::Protocol, error.what()};
}

}  // namespace

uint64_t lane_of(const RefId& ref) {
  static_assert(std::has_unique_object_representations_v<RefId>);
  // Two values that share a lane only wait for each other's large arguments.
  return stable_hash({reinterpret_cast<const char*>(&ref), sizeof ref}) | uint64_t{1} << 63U;
}

const FunctionInfo& fetch_operation() {
  static const auto& operation = *new FunctionInfo("to_here");
  return operation;
}

OwnedObject::OwnedObject(const ObjectHost& host, const RefId& ref)
    : host_(host),
      lock_(std::make_shared<ObjectLock>(host, static_cast<uint32_t>(lane_of(ref)), created_)) {}

void OwnedObject::finish_creation(Result result, const std::string& operation) {
  if (auto* value = std::get_if<Value>(&result)) {
    created_->set_value(std::move(*value));
  } else {
    created_->set_error(
        host_.exceptions.to_exception(std::get<Failure>(result), operation, host_.runtime.name()));
  }
  lock_->open();
}

Value OwnedObject::value_of_type(const std::type_info& type) const {
  const Value& value = created_->value();
  if (value.type->foreign != nullptr && type == typeid(at::Tensor)) {
    if (at::Tensor* const tensor = value.type->foreign->as_tensor(value.object.get())) {
      return {{value.object, tensor}, &value_type<at::Tensor>()};
    }
  }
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

void OwnedObject::take_turn(TurnRequest wanted, TaskOrigin origin,
                            std::function<void(const TurnGuard&)> work) {
  wanted.admit = [agent = host_.runtime.shared_from_this(), origin,
                  work = std::move(work)](Turn turn) mutable {
    Task task = [turn = std::move(turn), work = std::move(work)]() mutable {
      std::optional<ThreadPool::LastAct> passing_the_turn_on;
      const TurnGuard guard(std::move(turn));
      work(guard);
      passing_the_turn_on.emplace();
    };
    agent->pool().submit(std::move(task), origin);
  };
  lock().enter(std::move(wanted));
}

void OwnedObject::queue_visit(const std::shared_ptr<Visit>& visit, bool returns) {
  Request& request = *visit->request;
  take_turn(
      {.name = &visit->name,
       .line = request.from(),
       .chain = request.scope().chain,
       .gate = returns ? nullptr : host_.server.gate(request),
       .returns = returns,
       .waiter = request.scope().cancellation,
       .refuse = [visit](Failure failure) { visit->conclude(std::move(failure)); }},
      request.origin(visit->kind), [self = shared_from_this(), visit](const TurnGuard& guard) {
        // The caller's replies may have piled up while this waited for a thread.
        if (!guard.is_inside_another() && !self->host_.server.replies_fit(visit->request->from())) {
          self->queue_visit(visit, /*returns=*/true);
          return;
        }
        guard.extend(visit->request->scope());
        visit->conclude(std::nullopt);
      });
}

void OwnedObject::run_method(Request& request, Finish finish) const {
  Result object = value();
  if (const auto* value = std::get_if<Value>(&object)) {
    host_.server.run(request, *value, std::move(finish));
  } else {
    finish(std::move(object));
  }
}

void OwnedObject::call_method(const RequestPtr& request, Finish finish) {
  if (auto unknown = host_.server.find_handler(*request)) {
    finish(std::move(*unknown));
    return;
  }
  if (request->handler().kind == Handler::Kind::ConcurrentMethod) {
    request->scope().cancellation->set_awaited(created_);
    created_->on_done([self = shared_from_this(), request, finish = std::move(finish)]() mutable {
      self->host_.server.submit(*request, [self, request, finish = std::move(finish)]() mutable {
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
  host_.server.count_as(*request, fetch_operation());
  auto conclude = [this, request, wanted = request->arguments().read<std::string>()](
                      std::optional<Failure> refusal) {
    request->count_as_started();
    Result result = refusal ? Result(std::move(*refusal)) : value();
    if (auto obstacle = host_.server.obstacle(*request)) {
      result = std::move(*obstacle);
    } else if (const auto* value = std::get_if<Value>(&result)) {
      result = fetched_as(*value, wanted);
    }
    host_.server.reply(*request, std::move(result));
  };
  queue_visit(std::make_shared<Visit>(
      Visit{request, fetch_operation().name, TaskKind::Library, std::move(conclude)}));
}

FuturePtr OwnedObject::copy_async(const std::type_info& type, const CallChain& chain,
                                  Duration timeout) {
  auto copy = std::make_shared<FutureState>(host_.runtime.shared_from_this());
  const auto fail = [copy](const Failure& failure) {
    const NoUserCode timing(*copy->agent());
    copy->set_error(failure.to_exception(fetch_operation().name, copy->agent()->name()));
  };
  const Timers::Id timer = host_.runtime.timers().schedule(
      deadline_after(timeout), [fail, timeout] { fail(timeout_after(timeout)); });
  take_turn({.name = &fetch_operation().name,
             .line = host_.rank,
             .chain = chain,
             .waiter = copy,
             .refuse = fail},
            {host_.rank, TaskKind::Library},
            [self = shared_from_this(), copy, timer, &type](const TurnGuard&) {
              self->host_.runtime.timers().cancel(timer);
              try {
                copy->set_value(self->value_of_type(type).copy());
              } catch (...) {
                copy->set_error(std::current_exception());
              }
            });
  return copy;
}

}  // namespace tensorcall::detail
