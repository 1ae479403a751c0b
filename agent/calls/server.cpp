#include <algorithm>

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/call_name.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// A cancellation waits this long for a request that it has overtaken.
constexpr std::chrono::minutes kLongestTransfer{5};

struct RunningHandler {
  const Server* server = nullptr;
  Request* request = nullptr;
  const Value* object = nullptr;
};
thread_local RunningHandler handler_of_this_thread;

/// Describes the exception that is being handled.
Failure failure_to(const std::string& action) {
  Failure failure = Failure::raised(std::current_exception());
  failure.message = "cannot " + action + ": " + failure.message;
  return failure;
}

/// Copies a deferred handler's result, because others may wait on the same future.
Result copy_result(FutureState& future, const ExceptionTypes& exceptions) {
  const Value* value = nullptr;
  try {
    value = &future.value();
    return value->copy();
  } catch (...) {
    return value != nullptr ? failure_to("copy the result")
                            : exceptions.describe(std::current_exception());
  }
}

}  // namespace

void name_this_call(const FunctionInfo& function) {
  if (const RunningHandler& running = handler_of_this_thread; running.request != nullptr) {
    running.server->count_as(*running.request, function);
  }
}

const FunctionInfo& function_of_this_call() {
  return handler_of_this_thread.request->function();
}

const Value& object_of_this_call() {
  return *handler_of_this_thread.object;
}

Request::Request(Server& server, Inbound&& message)
    : server_(server),
      message_(std::move(message)),
      terms_(read_terms(message_.in)),
      modes_(read_modes(message_.in)),
      scope_(read_scope(message_.in)) {}

Request::~Request() {
  server_.close(*this);
}

void Request::set_deadline(Deadline deadline) {
  scope_.deadline = deadline;
  scope_.cancellation->set_deadline(deadline);
}

Server::Server(Runtime& runtime, const Membership& members, Messenger& messenger,
               PeerClocks& clocks, const DevicePlan& devices, const Registry& registry)
    : runtime_(runtime),
      members_(members),
      messenger_(messenger),
      clocks_(clocks),
      devices_(devices),
      registry_(registry),
      counters_(CallCounters::Side::Handled, members) {}

void Server::on_message(Inbound message) {
  if (const Header& header = message.in.header(); header.service == ServiceId::Cancellations) {
    on_cancellation({message.from, header.id}, static_cast<CancelKind>(header.kind));
    return;
  }
  const RequestPtr request = open(std::move(message));
  // Whoever calls a request's `Finish` keeps the request alive.
  serve(request, [this, &open = *request](Result result) { reply(open, std::move(result)); });
}

RequestPtr Server::open(Inbound&& message) {
  auto fresh = std::make_shared<Cancellation>();
  auto request = std::make_shared<Request>(*this, std::move(message));
  CallScope& scope = request->scope_;
  scope.agent = runtime_.shared_from_this();
  scope.caller = request->from();
  trace(TraceKind::RequestBegin, *request, request->message_.bytes);
  {
    const std::scoped_lock lock(mutex_);
    request->older_ = std::exchange(newest_, request.get());
    if (request->older_ != nullptr) {
      request->older_->newer_ = request.get();
    }
    scope.cancellation = std::move(fresh);
    if (const auto early = cancellations_.find({scope.caller, request->id()});
        early != cancellations_.end()) {
      scope.cancellation = early->second;
      index_requests();
    }
  }
  request->set_deadline(deadline_after(Duration(request->terms_.timeout), request->arrived_));
  if (request->terms_.borrows &&
      !BorrowedMemory::is_intact(request->arguments().take_last_blob())) {
    scope.cancellation->cancel();
  }
  return request;
}

void Server::serve(const RequestPtr& request, Finish finish) {
  if (auto failure = find_handler(*request)) {
    finish(std::move(*failure));
    return;
  }
  submit(*request, [request, finish = std::move(finish)]() mutable {
    request->server_.run(*request, {}, std::move(finish));
  });
}

std::optional<Failure> Server::find_handler(Request& request) const {
  try {
    const auto id = request.arguments().read<uint64_t>();
    request.handler_ = &registry_.find(id, request.arguments().read<uint64_t>());
    count_as(request, request.handler_->info);
    return std::nullopt;
  } catch (const ProtocolError& error) {
    return Failure{ErrorKind::Protocol, error.what()};
  }
}

void Server::submit(Request& request, Task task) {
  const TaskOrigin origin = request.origin(TaskKind::Call);
  if (const FuturePtr closed = gate(request)) {
    closed->on_done([agent = request.scope_.agent, task = std::move(task), origin]() mutable {
      agent->pool().submit(std::move(task), origin);
    });
  } else {
    runtime_.pool().submit(std::move(task), origin);
  }
}

FuturePtr Server::gate(Request& request) {
  const FuturePtr& attachments = request.message_.gate;
  if (request.scope_.deadline == kNoDeadline || request.from() == members_.own_rank()) {
    return attachments;
  }
  const Clock::duration tolerance = Duration(request.terms_.timeout) / 8;
  if (const Clock::duration late = lateness(request); -tolerance <= late && late <= tolerance) {
    return attachments;
  }
  request.doubts_deadline_ = true;
  const FuturePtr measured = clocks_.measure(request.from());
  return attachments ? when_all({attachments, measured}) : measured;
}

Clock::duration Server::lateness(const Request& request) const {
  return clocks_.lateness(request.from(), request.scope_.deadline, request.terms_.deadline);
}

void Server::run(Request& request, const Value& object, Finish finish) {
  const auto now = Clock::now();
  request.count_as_started(now);
  if (auto failure = obstacle(request, now)) {
    finish(std::move(*failure));
    return;
  }
  const Handler& handler = request.handler();
  if (handler.object_type != nullptr && *handler.object_type != object.type->id) {
    finish(Failure{ErrorKind::Protocol, "it is not a method of " + object.type->wire_name()});
    return;
  }
  Reader& in = request.arguments();
  in.await_devices();
  Outcome outcome;
  try {
    const ScopeGuard guard(request.scope_);
    const WaitNode::Working working(request.scope_.cancellation.get());
    trace(TraceKind::HandlerBegin, request);
    const auto outer = std::exchange(handler_of_this_thread, {this, &request, &object});
    const auto traced = c10::make_scope_exit([&] {
      handler_of_this_thread = outer;
      runtime_.fork_guard().exit_if_inherited();
      trace(TraceKind::HandlerEnd, request);
    });
    request.modes_.enter();
    outcome = handler.run(object.object.get(), in);
  } catch (...) {
    Failure failure = registry_.exceptions().describe(std::current_exception());
    if (!in.finished()) {
      failure = {ErrorKind::Protocol, "cannot read the arguments: " + failure.message};
    }
    finish(std::move(failure));
    return;
  }
  if (!outcome.deferred) {
    request.succeeded_ = true;
    const ThreadPool::LastAct last;
    finish(std::move(outcome.value));
    return;
  }
  const FuturePtr future = outcome.deferred;
  future->add_waiter(request.scope_);
  request.scope_.cancellation->set_awaited(future);
  Value kept = outcome.needs_object ? object : Value();
  if (future->is_promised()) {
    const std::scoped_lock lock(mutex_);
    request.promiser_ = std::exchange(kept, {});
  }
  Task conclude = [this, request = request.shared_from_this(), kept = std::move(kept),
                   outcome = std::move(outcome), finish = std::move(finish)]() mutable {
    if (outcome.deferred->is_promised()) {
      const std::scoped_lock lock(mutex_);
      std::swap(kept, request->promiser_);
    }
    Result result = copy_result(*outcome.deferred, registry_.exceptions());
    request->succeeded_ = std::holds_alternative<Value>(result);
    finish(std::move(result));
  };
  future->on_done([agent = request.scope_.agent, conclude = std::move(conclude)]() mutable {
    agent->run_user_code(std::move(conclude));
  });
}

std::optional<Failure> Server::obstacle(Request& request, Clock::time_point now) const {
  const CallScope& scope = request.scope_;
  if (std::exchange(request.doubts_deadline_, false)) {
    request.set_deadline(
        scope.deadline -
        std::clamp<Clock::duration>(lateness(request), {}, Duration(request.terms_.timeout)));
  }
  if (runtime_.stopped()) {
    return Failure{ErrorKind::Cancelled, "it stopped before the call could start"};
  }
  if (scope.cancellation->happened()) {
    return Failure{ErrorKind::Cancelled, "it was cancelled before it could start"};
  }
  if (scope.cancellation->expired() || now >= scope.deadline) {
    return Failure{ErrorKind::Timeout, "timed out before it could start"};
  }
  try {
    for (const DevicePair& pair : request.arguments().device_map()) {
      devices_.use(pair.to);
    }
  } catch (const UsageError& error) {
    return Failure{ErrorKind::Usage, "the device map of " + members_.name(request.from()) +
                                         " for it is wrong: " + error.what()};
  }
  return std::nullopt;
}

void Server::reply(Request& request, Result result, uint64_t lane) {
  const Rank caller = request.from();
  Message message;
  if (auto* value = std::get_if<Value>(&result)) {
    try {
      if (value->type->encode == nullptr) {
        throw UsageError(value->type->wire_name() + " has no codec");
      }
      const DeviceMap way_back = inverse_of(request.arguments().device_map());
      const c10::AutoGradMode as_in_the_call(request.modes_.grad);
      Writer out = messenger_.make_writer();
      out.set_device_map(way_back);
      if (!request.arguments().host_target().is_cpu()) {
        out.send_unmapped_to_cpu();  // The handler has brought the arguments from there.
      }
      out.message().header = make_header(ServiceId::Client, ReplyKind::Value, request.id());
      value->type->encode(out, value->object.get());
      out.check_size();
      *value = {};  // What only the result held need not be copied.
      message = messenger_.finish(std::move(out), caller, request.scope_);
    } catch (...) {
      result = failure_to("send the result");
    }
  }
  if (auto* failure = std::get_if<Failure>(&result)) {
    // The caller would learn nothing from a message over the limit.
    failure->shorten(messenger_.limits().max_message_bytes);
    message = {make_header(ServiceId::Client, ReplyKind::Failure, request.id()), pack(*failure)};
  } else if (caller != members_.own_rank()) {
    messenger_.charge(caller, Window::Replies, message);
  }
  message.header.lane = lane;
  request.succeeded_ = std::holds_alternative<Value>(result);
  request.bytes_sent_ = message.total_bytes();
  trace(TraceKind::ReplySent, request);
  messenger_.send(caller, std::move(message));
}

void Server::acknowledge(const Request& request) {
  Message message{make_header(ServiceId::Client, ReplyKind::Value, request.id())};
  message.can_wait = true;
  messenger_.send(request.from(), std::move(message));
}

void Server::close(Request& request) {
  trace(request.succeeded_ ? TraceKind::RequestEnd : TraceKind::RequestFailed, request,
        request.bytes_sent_);
  const auto now = Clock::now();
  const auto started = std::min(request.started_.load(std::memory_order_relaxed), now);
  {
    const std::scoped_lock lock(mutex_);
    if (request.is_indexed_) {
      cancellations_.erase({request.from(), request.id()});
    }
    (request.newer_ != nullptr ? request.newer_->older_ : newest_) = request.older_;
    if (request.older_ != nullptr) {
      request.older_->newer_ = request.newer_;
    }
    counters_.count({request.function_.load(std::memory_order_relaxed), request.from(),
                     request.succeeded_, request.bytes_sent_, request.message_.bytes,
                     now - request.arrived_, started - request.arrived_});
  }
  // A call that ended in time has not been given up, however long a promise remembers it.
  if (const auto& cancellation = request.scope_.cancellation;
      cancellation.use_count() > 1 && !cancellation->caller_gave_up()) {
    request.set_deadline(kNoDeadline);
  }
  messenger_.give_back(request.from(), request.message_.charge);
  runtime_.pool_spinner().note_call(request.bytes_sent_);
}

void Server::index_requests() {
  for (Request* next = newest_; next != nullptr && !next->is_indexed_; next = next->older_) {
    if (!next->outlives_caller_) {
      cancellations_.try_emplace({next->from(), next->id()}, next->scope_.cancellation);
    }
    next->is_indexed_ = true;
  }
}

void Server::on_cancellation(const CallId& call, CancelKind kind) {
  using enum CancelKind;
  std::unique_lock lock(mutex_);
  index_requests();
  auto found = cancellations_.find(call);
  if (found == cancellations_.end()) {
    if (kind == Cancel || kind == Expire) {
      return;  // The request is over.
    }
    found = cancellations_.emplace(call, std::make_shared<Cancellation>()).first;
    runtime_.timers().schedule(Clock::now() + kLongestTransfer,
                               [this, call] { forget_cancellation(call); });
  }
  const auto cancellation = found->second;
  lock.unlock();
  if (kind == Expire || kind == ExpireEarly) {
    cancellation->expire();
  } else {
    cancellation->cancel();
  }
}

void Server::outlive_caller(Request& request) {
  request.set_deadline(kNoDeadline);
  const std::scoped_lock lock(mutex_);
  request.outlives_caller_ = true;
  cancellations_.erase({request.from(), request.id()});
}

void Server::forget_cancellation(const CallId& call) {
  const std::scoped_lock lock(mutex_);
  cancellations_.erase(call);
}

std::shared_ptr<Cancellation> Server::cancellation_of(Rank caller, uint64_t call) {
  const std::scoped_lock lock(mutex_);
  index_requests();
  const auto found = cancellations_.find({caller, call});
  return found == cancellations_.end() ? nullptr : found->second;
}

void Server::on_peer_lost(Rank peer) {
  resume_held(peer);
  std::unique_lock lock(mutex_);
  index_requests();
  const std::map theirs(cancellations_.lower_bound({peer, 0}),
                        cancellations_.lower_bound({peer + 1, 0}));
  counters_.retire(peer);
  lock.unlock();
  for (const auto& [call, cancellation] : theirs) {
    cancellation->cancel();
  }
}

void Server::on_stop() {
  resume_held(std::nullopt);
  std::unique_lock lock(mutex_);
  index_requests();
  const auto all = cancellations_;
  lock.unlock();
  for (const auto& [call, cancellation] : all) {
    cancellation->cancel();
  }
}

void Server::release() {
  std::vector<Value> objects;
  const std::scoped_lock lock(mutex_);
  for (Request* request = newest_; request != nullptr; request = request->older_) {
    objects.push_back(std::exchange(request->promiser_, {}));
  }
}

bool Server::replies_fit(Rank caller) const {
  return messenger_.has_room(caller, Window::Replies) || runtime_.stopped() ||
         members_.is_lost(caller);
}

bool Server::hold_until_replies_fit(Rank caller, Task resume) {
  const std::scoped_lock lock(held_mutex_);
  const bool is_full = !replies_fit(caller);
  if (is_full) {
    held_.emplace(caller, std::move(resume));
  }
  return is_full;
}

void Server::resume_held(std::optional<Rank> caller) {
  std::vector<Task> resumed;
  std::unique_lock lock(held_mutex_);
  auto [next, end] = caller ? held_.equal_range(*caller) : std::pair(held_.begin(), held_.end());
  while (next != end) {
    if (const auto entry = next++; replies_fit(entry->first)) {
      resumed.push_back(std::move(held_.extract(entry).mapped()));
    }
  }
  lock.unlock();
  for (Task& resume : resumed) {
    resume();
  }
}

void Server::count_as(Request& request, const FunctionInfo& operation) const {
  request.function_.store(&operation, std::memory_order_release);
  trace(TraceKind::RequestNamed, request);
}

void Server::trace(TraceKind kind, const Request& request, uint64_t amount) const {
  if (TraceSink* tracer = runtime_.tracer()) [[unlikely]] {
    tracer->record(kind, Clock::now(), request.from(), request.id(), amount,
                   request.function_.load()->name);
  }
}

void Server::add_stats(Stats& stats) const {
  std::vector<OpenCall> open;
  std::unique_lock lock(mutex_);
  for (const Request* request = newest_; request != nullptr; request = request->older_) {
    const bool is_queued = request->started_.load(std::memory_order_relaxed) == kNoDeadline;
    open.push_back({request->function_.load(std::memory_order_acquire), request->from(),
                    is_queued ? CallState::Queued : CallState::Running, request->arrived_});
  }
  CallCounters counters = counters_;
  lock.unlock();
  std::move(counters).report(std::move(open), stats);
}

}  // namespace tensorcall::detail
