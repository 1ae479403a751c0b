#include <algorithm>

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/agent/calls/request.h>
#include <tensorcall/agent/calls/scope_codec.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/wire/exclusive.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// Of the exception that is being handled.
Failure failure_to(const std::string& action) {
  Failure failure = Failure::raised(std::current_exception());
  failure.message = "cannot " + action + ": " + failure.message;
  return failure;
}

Result copy_of(const Result& result) {
  try {
    const auto* value = std::get_if<Value>(&result);
    return value != nullptr ? value->copy() : result;
  } catch (...) {
    return failure_to("copy the result");
  }
}

}  // namespace

Result Request::result_of(FutureState& future) const {
  try {
    return future.value();
  } catch (...) {
    return agent_.registry().exceptions().describe(std::current_exception());
  }
}

Request::Request(AgentCore& agent, Inbound message)
    : agent_(agent),
      message_(std::move(message)),
      record_{from(), message_.in.header().id, Clock::now(), message_.bytes},
      terms_(read_terms(message_.in)),
      modes_(read_modes(message_.in)),
      scope_(read_scope(message_.in)) {
  scope_.agent = agent.shared_from_this();
  scope_.caller = from();
  trace(TraceKind::RequestBegin, message_.bytes);
  scope_.cancellation = agent.service<OpenRequests>().enter(record_);
  set_deadline(deadline_after(Duration(terms_.timeout), record_.arrived));
  if (terms_.borrows && !BorrowedMemory::is_intact(message_.in.take_last_blob())) {
    scope_.cancellation->cancel();
  }
}

Request::~Request() {
  trace(record_.succeeded ? TraceKind::RequestEnd : TraceKind::RequestFailed, record_.bytes_sent);
  agent_.service<OpenRequests>().leave(record_);
  // A call that ended in time has not been given up, however long a promise remembers it.
  if (scope_.cancellation.use_count() > 1 && !scope_.cancellation->caller_gave_up()) {
    set_deadline(kNoDeadline);
  }
  agent_.service<Windows>().give_back(from(), message_.charge);
}

void Request::trace(TraceKind kind, uint64_t amount) const {
  if (Tracer* tracer = agent_.monitor().tracer()) [[unlikely]] {
    tracer->record(kind, Clock::now(), from(), record_.id, amount, record_.function.load()->name);
  }
}

void Request::count_as(const FunctionInfo& operation) {
  record_.function.store(&operation, std::memory_order_release);
  trace(TraceKind::RequestNamed);
}

void Request::count_as_started(Clock::time_point now) {
  record_.started.store(now, std::memory_order_relaxed);
}

void Request::set_deadline(Deadline deadline) {
  scope_.deadline = deadline;
  scope_.cancellation->set_deadline(deadline);
}

Clock::duration Request::lateness() const {
  return agent_.service<PeerClocks>().lateness(from(), scope_.deadline, terms_.deadline);
}

FuturePtr Request::gate() {
  if (scope_.deadline == kNoDeadline || from() == agent_.rank()) {
    return message_.gate;
  }
  const Clock::duration tolerance = Duration(terms_.timeout) / 8;
  if (const Clock::duration late = lateness(); -tolerance <= late && late <= tolerance) {
    return message_.gate;
  }
  doubts_deadline_ = true;
  const FuturePtr measured = agent_.service<PeerClocks>().measure(from());
  return message_.gate ? when_all({message_.gate, measured}) : measured;
}

TaskOrigin Request::origin(TaskKind kind) const {
  return {from(), terms_.blocks_a_handler ? TaskKind::Awaited : kind};
}

void Request::outlive_caller() {
  set_deadline(kNoDeadline);
  agent_.service<OpenRequests>().shield(from(), record_.id);
}

std::optional<Failure> Request::find_handler() {
  try {
    const auto id = message_.in.read<uint64_t>();
    handler_ = &agent_.registry().find(id, message_.in.read<uint64_t>());
    count_as(handler_->info);
    return std::nullopt;
  } catch (const ProtocolError& error) {
    return Failure{ErrorKind::Protocol, error.what()};
  }
}

std::optional<Failure> Request::obstacle(Clock::time_point now) {
  if (std::exchange(doubts_deadline_, false)) {
    set_deadline(scope_.deadline -
                 std::clamp<Clock::duration>(lateness(), {}, Duration(terms_.timeout)));
  }
  if (agent_.stopped()) {
    return Failure{ErrorKind::Cancelled, "it stopped before the call could start"};
  }
  if (scope_.cancellation->happened()) {
    return Failure{ErrorKind::Cancelled, "it was cancelled before it could start"};
  }
  if (scope_.cancellation->expired() || now >= scope_.deadline) {
    return Failure{ErrorKind::Timeout, "timed out before it could start"};
  }
  try {
    for (const DevicePair& pair : message_.in.device_map()) {
      agent_.devices().use(pair.to);
    }
  } catch (const UsageError& error) {
    return Failure{ErrorKind::Usage, "the device map of " + agent_.members().name(from()) +
                                         " for it is wrong: " + error.what()};
  }
  return std::nullopt;
}

void Request::run(const Value& object, std::function<void(Result)> finish) {
  const auto now = Clock::now();
  count_as_started(now);
  if (auto failure = obstacle(now)) {
    finish(std::move(*failure));
    return;
  }
  if (handler_->object_type != nullptr && *handler_->object_type != object.type->id) {
    finish(Failure{ErrorKind::Protocol, "it is not a method of " + object.type->wire_name()});
    return;
  }
  message_.in.await_devices();
  Outcome outcome;
  try {
    const ScopeGuard guard(scope_);
    const WaitNode::Working working(scope_.cancellation.get());
    trace(TraceKind::HandlerBegin);
    const auto traced = c10::make_scope_exit([this] {
      agent_.fork_guard().exit_if_inherited();
      trace(TraceKind::HandlerEnd);
    });
    modes_.enter();
    outcome = handler_->run(object.object.get(), message_.in);
  } catch (...) {
    Failure failure = agent_.registry().exceptions().describe(std::current_exception());
    if (!message_.in.finished()) {
      failure = {ErrorKind::Protocol, "cannot read the arguments: " + failure.message};
    }
    finish(std::move(failure));
    return;
  }
  if (!outcome.deferred) {
    record_.succeeded = true;
    finish(std::move(outcome.value));
    return;
  }
  const FuturePtr future = outcome.deferred;
  future->add_waiter(scope_);
  scope_.cancellation->set_awaited(future);
  Task conclude = [self = shared_from_this(), object, outcome = std::move(outcome),
                   finish = std::move(finish)] {
    // The result is copied because others may wait on the same future.
    Result result = copy_of(self->result_of(*outcome.deferred));
    self->record_.succeeded = std::holds_alternative<Value>(result);
    finish(std::move(result));
  };
  future->on_done([agent = scope_.agent, conclude = std::move(conclude)]() mutable {
    agent->run_user_code(std::move(conclude));
  });
}

void Request::reply(Result result, uint64_t lane) {
  const uint64_t id = message_.in.header().id;
  Message message;
  if (auto* value = std::get_if<Value>(&result)) {
    try {
      if (value->type->encode == nullptr) {
        throw UsageError(value->type->wire_name() + " has no codec");
      }
      const DeviceMap way_back = inverse_of(message_.in.device_map());
      const c10::AutoGradMode as_in_the_call(modes_.grad);
      Writer out = agent_.make_writer();
      out.set_device_map(way_back);
      if (!message_.in.host_target().is_cpu()) {
        out.send_unmapped_to_cpu();  // The handler has brought the arguments from there.
      }
      out.message().header = make_header(ServiceId::Caller, ReplyKind::Value, id);
      value->type->encode(out, value->object.get());
      out.check_size();
      *value = {};  // What only the result held need not be copied.
      message = agent_.finish(std::move(out), from(), scope_);
    } catch (...) {
      result = failure_to("send the result");
    }
  }
  if (auto* failure = std::get_if<Failure>(&result)) {
    // The caller would have to drop this worker for a message over the limit.
    failure->shorten(agent_.limits().max_message_bytes);
    message = {make_header(ServiceId::Caller, ReplyKind::Failure, id), pack(*failure)};
  } else if (from() != agent_.rank()) {
    agent_.service<Windows>().charge(from(), Window::Replies, message);
  }
  message.header.lane = lane;
  record_.succeeded = std::holds_alternative<Value>(result);
  record_.bytes_sent = message.total_bytes();
  trace(TraceKind::ReplySent);
  agent_.send(from(), std::move(message));
}

void Request::acknowledge() const {
  agent_.send(from(), {make_header(ServiceId::Caller, ReplyKind::Value, message_.in.header().id)});
}

void submit_call(Request& request, Task task) {
  const TaskOrigin origin = request.origin(TaskKind::Call);
  if (const FuturePtr gate = request.gate()) {
    gate->on_done([agent = request.scope().agent, task = std::move(task), origin]() mutable {
      agent->pool().submit(std::move(task), origin);
    });
  } else {
    request.scope().agent->pool().submit(std::move(task), origin);
  }
}

}  // namespace tensorcall::detail
