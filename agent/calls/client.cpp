#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/rpc/agent_core.h>
#include <tensorcall/wire/frame.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

Failure timeout_after(Duration timeout) {
  return {ErrorKind::Timeout, "timed out after " + to_text(timeout)};
}

Caller::Caller(AgentCore& agent) : agent_(agent), book_(CallBook::Side::Made, agent.members()) {}

void Caller::start(Pending call, Deadline deadline, Message request) {
  ++unfinished_;
  const uint64_t id = ++started_;
  const Rank peer = call.peer;
  call.future->set_call(id);
  call.may_be_overtaken = !fits_frame(request) || request.header.lane != 0;
  call.bytes = request.total_bytes();
  if (Tracer* tracer = agent_.monitor().tracer()) [[unlikely]] {
    tracer->record(TraceKind::CallBegin, call.started, peer, id, call.bytes, call.operation->name);
  }
  std::unique_lock lock(mutex_);
  // Both flags are set before the table is swept, so a call is either refused here or swept.
  if (agent_.stopped() || agent_.members().is_lost(peer)) {
    call.bytes = 0;
    count(id, call, nullptr, Clock::now());
    lock.unlock();
    fail(std::move(call), agent_.stopped() ? stop() : agent_.members().failure_from_loss(peer));
    return;
  }
  call.timer = agent_.timers().schedule(deadline, [this, id] { expire(id); });
  pending_.emplace(id, std::move(call));
  lock.unlock();
  request.header.id = id;
  agent_.send(peer, std::move(request));
}

void Caller::count_refusal(const FunctionInfo& operation, Rank peer, Clock::time_point started) {
  const ClosedCall call{.function = &operation, .peer = peer, .latency = Clock::now() - started};
  const std::scoped_lock lock(mutex_);
  book_.count(call);
}

void Caller::count(uint64_t id, const Pending& call, const Inbound* reply, Clock::time_point now) {
  const bool succeeded =
      reply != nullptr && static_cast<ReplyKind>(reply->in.header().kind) == ReplyKind::Value;
  const uint64_t received = reply != nullptr ? reply->bytes : 0;
  book_.count({call.operation, call.peer, succeeded, call.bytes, received, now - call.started});
  if (Tracer* tracer = agent_.monitor().tracer()) [[unlikely]] {
    tracer->record(succeeded ? TraceKind::CallEnd : TraceKind::CallFailed, now, call.peer, id,
                   received);
  }
}

bool Caller::must_wait_for_transport(uint64_t id, Task retry) {
  std::unique_lock lock(mutex_);
  const auto found = pending_.find(id);
  const auto borrowed = found == pending_.end() ? nullptr : found->second.borrowed;
  lock.unlock();
  if (!borrowed || !borrowed->released() || borrowed->released()->done()) {
    return false;
  }
  borrowed->revoke();
  borrowed->released()->on_done(std::move(retry));
  return true;
}

bool Caller::cancel(uint64_t id) {
  if (must_wait_for_transport(id, [this, id] { cancel(id); })) {
    return true;
  }
  auto call = take(id);
  if (!call) {
    return false;
  }
  using Kind = OpenRequests::Kind;
  agent_.service<OpenRequests>().send(call->peer, id,
                                      call->may_be_overtaken ? Kind::CancelEarly : Kind::Cancel);
  fail(std::move(*call), {ErrorKind::Cancelled, "it was cancelled"});
  return true;
}

std::optional<Rank> Caller::callee_of(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(id);
  return found == pending_.end() ? std::nullopt : std::optional(found->second.peer);
}

std::vector<FuturePtr> Caller::pending_calls(std::optional<Rank> peer) const {
  std::vector<FuturePtr> futures;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, call] : pending_) {
    if (peer.value_or(call.peer) == call.peer) {
      futures.push_back(call.future);
    }
  }
  return futures;
}

void Caller::on_message(Inbound message) {
  agent_.service<Windows>().give_back(message.from, message.charge);
  auto call = take(message.in.header().id, &message);
  if (!call) {
    return;  // It timed out, or was cancelled.
  }
  if (static_cast<ReplyKind>(message.in.header().kind) == ReplyKind::Value) {
    call->future->set_encoded({std::move(message.in), call->decode, &call->operation->name,
                               &agent_.members().name(call->peer), call->in_inference_mode});
    call.reset();
    --unfinished_;
    return;
  }
  Failure failure;
  try {
    failure = unpack<Failure>(message.in);
  } catch (const ProtocolError& error) {
    failure = {ErrorKind::Protocol, error.what()};
  }
  if (Clock::now() >= call->timer.first) {
    failure = timeout_after(call->timeout);  // The callee has only beaten the timer to it.
  }
  fail(std::move(*call), failure);
}

void Caller::expire(uint64_t id) {
  const NoUserCode timing(agent_);
  if (must_wait_for_transport(id, [this, id] { expire(id); })) {
    return;
  }
  if (auto call = take(id)) {
    using Kind = OpenRequests::Kind;
    agent_.service<OpenRequests>().send(call->peer, id,
                                        call->may_be_overtaken ? Kind::ExpireEarly : Kind::Expire);
    const Failure failure = timeout_after(call->timeout);
    fail(std::move(*call), failure);
  }
}

void Caller::on_peer_lost(Rank peer) {
  for (Pending& call : take_all(peer)) {
    fail(std::move(call), agent_.members().failure_from_loss(peer));
  }
  const std::scoped_lock lock(mutex_);
  book_.retire(peer);
}

void Caller::on_stop() {
  for (Pending& call : take_all(std::nullopt)) {
    fail(std::move(call), stop());
  }
}

void Caller::add_stats(Stats& stats) const {
  std::vector<OpenCall> open;
  std::unique_lock lock(mutex_);
  open.reserve(pending_.size());
  for (const auto& [id, call] : pending_) {
    open.push_back({call.operation, call.peer, CallState::Sent, call.started});
  }
  CallBook book = book_;
  lock.unlock();
  stats.pending_calls = open.size();
  std::move(book).report(std::move(open), stats);
}

std::optional<Caller::Pending> Caller::take(uint64_t id, const Inbound* reply) {
  const auto now = Clock::now();
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(id);
  if (found == pending_.end() || (reply != nullptr && found->second.peer != reply->from)) {
    return std::nullopt;
  }
  count(id, found->second, reply, now);
  agent_.timers().cancel(found->second.timer);
  return std::move(pending_.extract(found).mapped());
}

std::vector<Caller::Pending> Caller::take_all(std::optional<Rank> peer) {
  std::vector<Pending> calls;
  const std::scoped_lock lock(mutex_);
  for (auto next = pending_.begin(); next != pending_.end();) {
    if (const auto entry = next++; !peer || entry->second.peer == *peer) {
      count(entry->first, entry->second, nullptr, Clock::now());
      agent_.timers().cancel(entry->second.timer);
      calls.push_back(std::move(pending_.extract(entry).mapped()));
    }
  }
  return calls;
}

void Caller::fail(Pending call, const Failure& failure) {
  std::string operation = call.operation->name;
  if (failure.kind == ErrorKind::Protocol) {
    operation += call.operation->signature;
  }
  if (call.borrowed) {
    call.borrowed->revoke();
  }
  Task report = [this, future = std::move(call.future), failure, operation, peer = call.peer] {
    future->set_error(agent_.registry().exceptions().to_exception(failure, operation,
                                                                  agent_.members().name(peer)));
  };
  failure.registered ? agent_.run_user_code(std::move(report)) : report();
  call.held.reset();
  --unfinished_;
}

Failure Caller::stop() const {
  return {ErrorKind::Cancelled, agent_.members().self().name + " stopped before the reply came"};
}

}  // namespace tensorcall::detail
