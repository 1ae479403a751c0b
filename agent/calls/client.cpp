#include <c10/core/InferenceMode.h>

#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// Most calls end long before their deadlines, and a timer for each would be a tenth of their cost.
constexpr std::chrono::milliseconds kSweepDelay{100};

}  // namespace

Duration time_until(Deadline deadline) {
  return deadline == kNoDeadline
             ? Duration::zero()
             : std::max(std::chrono::ceil<Duration>(deadline - Clock::now()), Duration{1});
}

Failure timeout_after(Duration timeout) {
  return {ErrorKind::Timeout, "timed out after " + to_text(timeout)};
}

Rank life_of(Runtime& agent, const Target& target) {
  return agent.client().members().find(target);
}

Call::Call(const std::shared_ptr<Runtime>& agent, const Target& target, const Header& header,
           const FunctionInfo& operation, CallStyle style)
    : Call(agent, Destination{life_of(*agent, target), target.timeout}, header, operation, style) {}

Call::Call(const std::shared_ptr<Runtime>& agent, Destination to, const Header& header,
           const FunctionInfo& operation, CallStyle style)
    : client_(agent->client()),
      scope_(scope_for(agent)),
      operation_(operation),
      to_(to),
      style_(style),
      out_(client_.messenger_.make_writer()) {
  client_.begin(*this, header);
}

Call Call::function(const std::shared_ptr<Runtime>& agent, const Target& target,
                    const FunctionInfo& function, CallStyle style) {
  Call call(agent, target, make_header(ServiceId::Server, 0), function, style);
  call.name_handler(function);
  return call;
}

void Call::name_handler(const FunctionInfo& function) {
  out_.write(function.id);
  out_.write(function.signature_hash);
}

FuturePtr Call::send(Decoder decode, std::shared_ptr<const void> held) && {
  return client_.send(*this, decode, std::move(held));
}

Client::Client(Runtime& runtime, const Membership& members, Messenger& messenger,
               const DevicePlan& devices, const ExceptionTypes& exceptions)
    : runtime_(runtime),
      members_(members),
      messenger_(messenger),
      devices_(devices),
      exceptions_(exceptions),
      counters_(CallCounters::Side::Made, members) {}

void Client::begin(Call& call, const Header& header) const {
  if (call.to_.timeout) {
    deadline_after(*call.to_.timeout, call.started_);  // This refuses a negative one.
  }
  runtime_.check_running();
  note_thread_count();
  Writer& out = call.out_;
  if (call.callee() == members_.own_rank()) {
    out.set_lending(Lending::Never);
  } else if (call.style_ == CallStyle::Blocking) {
    out.set_lending(Lending::OwnedMemory);
  }
  out.message().header = header;
  if (!devices_.maps().empty()) {
    if (const DeviceMap* map = devices_.map_for(members_.info(call.callee()))) {
      out.set_device_map(*map);
    }
  }
  write_scope(out, call.scope_, Modes::current());
}

FuturePtr Client::send(Call& call, Decoder decode, std::shared_ptr<const void> held) {
  Writer& out = call.out_;
  const CallScope& scope = call.scope_;
  const Rank to = call.callee();
  out.check_size();
  auto future = std::make_shared<FutureState>(scope.agent);

  const bool blocks_a_handler = call.style_ == CallStyle::Blocking && scope.cancellation;
  const bool inherits = call.style_ == CallStyle::Blocking && !call.to_.timeout;
  Duration timeout = call.to_.timeout.value_or(runtime_.rpc_timeout());
  Deadline deadline = deadline_after(timeout, call.started_);
  if (inherits && scope.deadline != kNoDeadline) {
    deadline = scope.deadline;
    timeout = time_until(deadline);
  }
  Duration time_left = deadline == kNoDeadline ? Duration::zero() : timeout;

  const Window window = fits_frame(out.message()) ? Window::SmallCalls : Window::LargeCalls;
  std::optional<Failure> refusal;
  if (inherits && blocks_a_handler && scope.cancellation->happened()) {
    refusal = {ErrorKind::Cancelled, "the call that it is part of was cancelled"};
  } else if (call.style_ != CallStyle::Barrier && !blocks_a_handler) {
    // What fills the window may be waiting for a handler's blocking call, so that one goes at once.
    // There are no more of those than there are threads.
    refusal = wait_for_room(call, window, deadline, time_left);
  }
  // This is the last moment to refuse: a finished message's attachments wait for the callee.
  if (!refusal && members_.standing(to) == Membership::Standing::Leaving) {
    refusal = members_.failure_from_loss(to);
  }
  if (refusal) {
    future->set_error(refusal->to_exception(call.operation_.name, members_.name(to)));
    const std::scoped_lock lock(mutex_);
    counters_.count(
        {.function = &call.operation_, .peer = to, .latency = Clock::now() - call.started_});
    return future;
  }

  if (deadline != kNoDeadline) {
    deadline += call.grace_;
    timeout += call.grace_;
    time_left += call.grace_;
  }
  auto borrowed = BorrowedMemory::guard(out, runtime_);
  fill_in_terms(out, {static_cast<uint64_t>(time_left.count()), ticks_of(deadline),
                      blocks_a_handler, borrowed != nullptr});
  Message request = messenger_.finish(std::move(out), to, scope);
  messenger_.charge(to, window, request);
  start({future, decode, &call.operation_, to, timeout, call.started_, std::move(held),
         std::move(borrowed), c10::InferenceMode::is_enabled(), deadline},
        time_left, std::move(request));
  if (inherits && blocks_a_handler) {
    scope.cancellation->pass_on_to(future);
  }
  return future;
}

std::optional<Failure> Client::wait_for_room(const Call& call, Window window, Deadline deadline,
                                             Duration& time_left) {
  // A handler's calls have a reserve, since what fills the window may be waiting for them.
  const bool reserve = call.scope_.cancellation != nullptr;
  const auto must_wait = [&, to = call.callee()] {
    return !messenger_.has_room(to, window, reserve) && !runtime_.stopped() &&
           members_.takes_calls(to);
  };
  if (!must_wait()) {
    return std::nullopt;
  }
  const Waiting waiting;
  for (std::unique_lock lock(room_mutex_); must_wait(); sleep_on(room_changed_, lock, deadline)) {
    if (Clock::now() >= deadline) {
      return Failure{ErrorKind::Overloaded,
                     "for " + to_text(time_left) +
                         ", the calls that it has yet to finish filled limits.max_queued_bytes (" +
                         std::to_string(messenger_.limits().max_queued_bytes) + ")"};
    }
  }
  time_left = time_until(deadline);
  return std::nullopt;
}

void Client::on_credit(Rank /*peer*/) {
  const std::scoped_lock lock(room_mutex_);
  room_changed_.notify_all();
}

void Client::start(Pending&& call, Duration time_left, Message&& request) {
  ++unfinished_;
  const Rank peer = call.peer;
  const uint64_t bytes = request.total_bytes();
  call.may_be_overtaken = !fits_frame(request) || request.header.lane != 0;
  call.bytes = bytes;
  std::unique_lock lock(mutex_);
  const uint64_t id = ++started_;
  call.future->set_call(id);
  if (TraceSink* tracer = runtime_.tracer()) [[unlikely]] {
    tracer->record(TraceKind::CallBegin, call.started, peer, id, call.bytes, call.operation->name);
  }
  // Both flags are set before `fail_all`, so a call is either refused here or failed there.
  if (runtime_.stopped() || members_.is_lost(peer)) {
    call.bytes = 0;
    count(id, call, nullptr, Clock::now());
    lock.unlock();
    fail(std::move(call),
         runtime_.stopped() ? failure_from_stop() : members_.failure_from_loss(peer));
    return;
  }
  if (time_left != Duration::zero() && time_left < 10 * kSweepDelay) {
    start_timer(id, call);
  } else if (!is_sweep_scheduled_) {
    runtime_.timers().schedule(Clock::now() + kSweepDelay, [this] { sweep(); });
    is_sweep_scheduled_ = true;
    swept_ = id - 1;
  }
  pending_.emplace(id, std::move(call));
  lock.unlock();
  request.header.id = id;
  messenger_.send(peer, std::move(request));
  runtime_.caller_spinner().note_call(bytes);
}

void Client::start_timer(uint64_t id, Pending& call) {
  call.timer = runtime_.timers().schedule(call.deadline, [this, id] { expire(id); });
}

void Client::sweep() {
  const std::scoped_lock lock(mutex_);
  is_sweep_scheduled_ = false;
  while (swept_ < started_) {
    if (const auto found = pending_.find(++swept_);
        found != pending_.end() && !found->second.timer) {
      start_timer(found->first, found->second);
    }
  }
}

Client::Pending Client::extract(std::unordered_map<uint64_t, Pending>::iterator entry) {
  if (entry->second.timer) {
    runtime_.timers().cancel(*entry->second.timer);
  }
  if (pending_.size() == 1) {
    swept_ = started_;
  }
  return std::move(pending_.extract(entry).mapped());
}

void Client::on_message(Inbound message) {
  messenger_.give_back(message.from, message.charge);
  auto call = take(message.in.header().id, &message);
  if (!call) {
    return;  // It timed out, or was cancelled.
  }
  if (static_cast<ReplyKind>(message.in.header().kind) == ReplyKind::Value) {
    call->future->set_encoded({std::move(message.in), call->decode, &call->operation->name,
                               &members_.name(call->peer), call->in_inference_mode});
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
  if (Clock::now() >= call->deadline) {
    failure = timeout_after(call->timeout);  // The callee has only beaten the timer to it.
  }
  fail(std::move(*call), failure);
}

bool Client::cancel(uint64_t id) {
  return give_up(id, /*has_expired=*/false);
}

void Client::expire(uint64_t id) {
  const NoUserCode timing(runtime_);
  give_up(id, /*has_expired=*/true);
}

bool Client::give_up(uint64_t id, bool has_expired) {
  std::unique_lock lock(mutex_);
  const auto found = pending_.find(id);
  const auto borrowed = found == pending_.end() ? nullptr : found->second.borrowed;
  lock.unlock();
  if (borrowed && borrowed->released() && !borrowed->released()->done()) {
    // A transport may still read memory that the caller could free once it hears of the failure.
    borrowed->revoke();
    borrowed->released()->on_done(
        [this, id, has_expired] { has_expired ? expire(id) : static_cast<void>(cancel(id)); });
    return true;
  }
  auto call = take(id);
  if (!call) {
    return false;
  }
  using enum CancelKind;
  const CancelKind kind = call->may_be_overtaken ? (has_expired ? ExpireEarly : CancelEarly)
                                                 : (has_expired ? Expire : Cancel);
  messenger_.send(call->peer, {make_header(ServiceId::Cancellations, kind, id)});
  const Failure failure = has_expired ? timeout_after(call->timeout)
                                      : Failure{ErrorKind::Cancelled, "it was cancelled"};
  fail(std::move(*call), failure);
  return true;
}

void Client::on_peer_lost(Rank peer) {
  fail_all(peer, members_.failure_from_loss(peer));
  on_credit(peer);
  const std::scoped_lock lock(mutex_);
  counters_.retire(peer);
}

void Client::on_stop() {
  fail_all(std::nullopt, failure_from_stop());
  on_credit(members_.own_rank());
}

std::optional<Client::Pending> Client::take(uint64_t id, const Inbound* reply) {
  const auto now = Clock::now();
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(id);
  if (found == pending_.end() || (reply != nullptr && found->second.peer != reply->from)) {
    return std::nullopt;
  }
  count(id, found->second, reply, now);
  return extract(found);
}

void Client::fail_all(std::optional<Rank> peer, const Failure& failure) {
  std::vector<Pending> calls;
  std::unique_lock lock(mutex_);
  for (auto next = pending_.begin(); next != pending_.end();) {
    if (const auto entry = next++; !peer || entry->second.peer == *peer) {
      count(entry->first, entry->second, nullptr, Clock::now());
      calls.push_back(extract(entry));
    }
  }
  lock.unlock();
  for (Pending& call : calls) {
    fail(std::move(call), failure);
  }
}

void Client::fail(Pending call, const Failure& failure) {
  std::string operation = call.operation->name;
  if (failure.kind == ErrorKind::Protocol) {
    operation += call.operation->signature;
  }
  if (call.borrowed) {
    call.borrowed->revoke();
    call.borrowed->keep();
  }
  Task report = [this, future = std::move(call.future), failure, operation, peer = call.peer] {
    future->set_error(exceptions_.to_exception(failure, operation, members_.name(peer)));
  };
  failure.registered ? runtime_.run_user_code(std::move(report)) : report();
  call.held.reset();
  --unfinished_;
}

Failure Client::failure_from_stop() const {
  return {ErrorKind::Cancelled, runtime_.name() + " stopped before the reply came"};
}

void Client::count(uint64_t id, const Pending& call, const Inbound* reply, Clock::time_point now) {
  const bool succeeded =
      reply != nullptr && static_cast<ReplyKind>(reply->in.header().kind) == ReplyKind::Value;
  const uint64_t received = reply != nullptr ? reply->bytes : 0;
  counters_.count({call.operation, call.peer, succeeded, call.bytes, received, now - call.started});
  if (TraceSink* tracer = runtime_.tracer()) [[unlikely]] {
    tracer->record(succeeded ? TraceKind::CallEnd : TraceKind::CallFailed, now, call.peer, id,
                   received, {});
  }
}

std::optional<Rank> Client::callee_of(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pending_.find(id);
  return found == pending_.end() ? std::nullopt : std::optional(found->second.peer);
}

std::vector<FuturePtr> Client::pending_calls(std::optional<Rank> peer) const {
  std::vector<FuturePtr> futures;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, call] : pending_) {
    if (peer.value_or(call.peer) == call.peer) {
      futures.push_back(call.future);
    }
  }
  return futures;
}

void Client::add_stats(Stats& stats) const {
  std::vector<OpenCall> open;
  std::unique_lock lock(mutex_);
  open.reserve(pending_.size());
  for (const auto& [id, call] : pending_) {
    open.push_back({call.operation, call.peer, CallState::Sent, call.started});
  }
  CallCounters counters = counters_;
  lock.unlock();
  stats.pending_calls = open.size();
  std::move(counters).report(std::move(open), stats);
}

}  // namespace tensorcall::detail
