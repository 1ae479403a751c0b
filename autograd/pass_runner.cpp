#include <atomic>

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/context_tracker.h>
#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/pass_runner.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// What nodes and hooks run in: the pass's context, with gradients off.
class BackwardScope {
 public:
  BackwardScope(Runtime& agent, uint64_t context) : scope_(scope_of(agent, context)) {}

 private:
  static CallScope scope_of(Runtime& agent, uint64_t context) {
    CallScope scope = scope_for(agent.shared_from_this());
    scope.context = context;
    return scope;
  }

  c10::InferenceMode not_inference_{false};
  c10::NoGradGuard no_graph_;
  ScopeGuard scope_;
};

void check_ranks(const Pass::Message& message, const Membership& members) {
  if (const auto* failed = std::get_if<Pass::Failed>(&message)) {
    members.check_known(failed->worker);
  } else if (const auto* report = std::get_if<Pass::Marked>(&message)) {
    members.check_known(report->mark.to);
    for (const Pass::MarkId& mark : report->caused) {
      members.check_known(mark.to);
    }
  }
}

}  // namespace

void send_pass_message(Messenger& messenger, const PassAddress& address,
                       const Pass::Envelope& envelope) {
  DeviceMap way_back;
  if (const auto* gradient = std::get_if<Pass::Gradient>(&envelope.message);
      gradient != nullptr && gradient->value.defined() &&
      !(gradient->value.is_cpu() && envelope.device.is_cpu())) {
    way_back.emplace_back(gradient->value.device(), envelope.device);
  }
  Writer out = messenger.make_writer();
  out.set_device_map(way_back);
  static std::atomic<uint64_t> sent = 0;  // Only a trace needs the id, to pair the two ends.
  out.message().header = make_header(ServiceId::Autograd, 0, ++sent);
  out.message().can_wait = envelope.is_followed;
  out.write(address);
  out.write(envelope.message);
  out.check_size();
  messenger.fence_device_tensors(envelope.to, out.message());
  messenger.send(envelope.to, std::move(out).take());
}

PassRunner::PassRunner(const PassHost& host, const PassAddress& address, std::shared_ptr<Tape> tape)
    : host_(host),
      address_(address),
      pass_(std::move(tape), host.members.own_rank(), creator_of(address.pass),
            std::bind_front(std::cref(host.run_nested), address.context),
            host.messenger.limits().max_queued_bytes),
      attended_(creator_of(address.pass) == host.members.own_rank()) {}

void PassRunner::lead(Roots roots, bool retain_graph, Duration timeout) {
  const Deadline deadline = deadline_after(timeout);
  static const auto& operation = *new FunctionInfo("backward");
  const Monitor::Span span(host_.monitor, operation, host_.members.own_rank(), address_.context);
  const BackwardScope scope(host_.runtime, address_.context);
  pass_.start(std::move(roots), retain_graph);
  if (pass_.is_marking()) {
    send_outbox();
    run_nodes(deadline);  // Its graph task is set up while the marks are on their way.
  }
  for (work(); !pass_.over(); work()) {
    wait_for_mail(deadline, timeout);
  }
  const std::optional<PassFailure> failed = pass_.failure();
  if (!failed) {
    return;
  }
  // Reports may still come, and the pool answers them from now on.
  host_.runtime.pool().submit([self = shared_from_this()] { self->attend(); });
  const std::string what = operation.name + (failed->node.empty() ? "" : " of " + failed->node);
  std::rethrow_exception(failed->failure.to_exception(what, host_.members.name(failed->worker)));
}

void PassRunner::attend() {
  const BackwardScope scope(host_.runtime, address_.context);
  for (bool goes_on = true; goes_on;) {
    work();
    const std::scoped_lock lock(mutex_);
    goes_on = attended_ = !mailbox_.empty();
  }
}

void PassRunner::post(Inbound message) {
  enqueue([this, message = std::move(message)]() mutable {
    auto content = unpack<Pass::Message>(message.in);
    check_ranks(content, host_.members);
    pass_.receive(message.from, std::move(content));
  });
}

void PassRunner::post_failure(PassFailure failure) {
  enqueue([this, failure = std::move(failure)]() mutable { pass_.fail(std::move(failure)); });
}

void PassRunner::post_loss_of_a_peer() {
  enqueue([] {});  // `work` ends by looking for lost peers.
}

void PassRunner::enqueue(Task event) {
  std::unique_lock lock(mutex_);
  mailbox_.push_back(std::move(event));
  has_mail_ = true;
  const bool was_attended = std::exchange(attended_, true);
  const FuturePtr wakeup = std::move(wakeup_);
  lock.unlock();
  if (wakeup) {
    wakeup->set_value({});
  } else if (!was_attended) {
    host_.runtime.pool().submit([self = shared_from_this()] { self->attend(); });
  }
}

void PassRunner::work() {
  send_outbox();
  while (read_mail() || pass_.runnable()) {
    if (pass_.runnable() && pass_.next_step_is_foreign()) {
      run_nodes();
    } else if (pass_.runnable()) {
      pass_.step();  // It needs no graph task of libtorch's, which costs more than a small node.
      send_outbox();
    }
  }
  pass_.report_progress();
  fail_if_a_peer_is_lost();
  send_outbox();
  if (pass_.succeeded()) {
    host_.on_success(address_);
  }
}

void PassRunner::run_nodes(std::optional<Deadline> spin_deadline) try {
  static const auto& operation = *new FunctionInfo("backward nodes");
  const Monitor::Span span(host_.monitor, operation, creator_of(address_.pass), address_.context);
  auto callbacks = run_in_graph_task(pass_.retains_graph(), [&] {
    // libtorch moves a deeply nested pass to another thread, which the scope does not follow.
    std::optional<BackwardScope> scope;
    if (current_scope().context != address_.context) {
      scope.emplace(host_.runtime, address_.context);
    }
    while (spin_deadline && pass_.is_marking() && spin_for_mail(*spin_deadline)) {
      read_mail();
    }
    while (pass_.runnable()) {
      pass_.step();
      send_outbox();
      read_mail();
    }
  });
  for (std::function<void()>& callback : callbacks) {
    pass_.at_end(std::move(callback));
  }
} catch (...) {
  pass_.fail({host_.members.own_rank(), Failure::thrown(std::current_exception())});
}

bool PassRunner::spin_for_mail(Deadline deadline) {
  return Clock::now() < deadline &&
         host_.runtime.caller_spinner().spin_until([this] { return has_mail_.load(); }, deadline);
}

bool PassRunner::read_mail() {
  if (!has_mail_) {
    return false;
  }
  std::unique_lock lock(mutex_);
  has_mail_ = false;
  std::vector<Task> events = std::exchange(mailbox_, {});
  lock.unlock();
  for (Task& event : events) {
    try {
      event();
    } catch (...) {
      pass_.fail({host_.members.own_rank(), Failure::raised(std::current_exception())});
    }
    send_outbox();
  }
  return !events.empty();
}

void PassRunner::send_outbox() {
  for (auto outbox = pass_.take_outbox(); !outbox.empty(); outbox = pass_.take_outbox()) {
    for (Pass::Envelope& envelope : outbox) {
      if (envelope.to == host_.members.own_rank() &&
          std::holds_alternative<Pass::Marked>(envelope.message)) {
        pass_.receive(envelope.to, std::move(envelope.message));
        continue;
      }
      try {
        send_pass_message(host_.messenger, address_, envelope);
      } catch (...) {
        Failure failure = Failure::raised(std::current_exception());
        failure.message = "cannot send a gradient: " + failure.message;
        pass_.fail({host_.members.own_rank(), std::move(failure)});
      }
    }
  }
}

void PassRunner::fail_if_a_peer_is_lost() {
  for (const Rank peer : pass_.peers()) {
    if (host_.members.is_lost(peer)) {
      pass_.fail({peer, host_.members.failure_from_loss(peer)});
      return;
    }
  }
}

void PassRunner::wait_for_mail(Deadline deadline, Duration timeout) try {
  const auto wakeup = std::make_shared<FutureState>(host_.runtime.shared_from_this());
  std::unique_lock lock(mutex_);
  if (!mailbox_.empty()) {
    return;
  }
  wakeup_ = wakeup;
  lock.unlock();
  const auto take_down = c10::make_scope_exit([&] {
    const std::scoped_lock relock(mutex_);
    wakeup_.reset();
  });
  if (Clock::now() >= deadline || !wakeup->wait_until(deadline)) {
    pass_.fail(timeout_failure(timeout));
  }
} catch (const CancelledError& error) {
  pass_.fail({host_.members.own_rank(), {ErrorKind::Cancelled, error.what()}});
}

PassFailure PassRunner::timeout_failure(Duration timeout) const {
  std::set<Rank> awaited = pass_.awaited();
  awaited.erase(host_.members.own_rank());
  std::string text = "timed out after " + to_text(timeout);
  for (const Rank rank : awaited) {
    text += (rank == *awaited.begin() ? ", waiting for " : " and ") + host_.members.name(rank);
  }
  return {awaited.empty() ? host_.members.own_rank() : *awaited.begin(),
          {ErrorKind::Timeout, text}};
}

}  // namespace tensorcall::detail
