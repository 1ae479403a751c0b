#include <atomic>

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/pass_runner.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// What nodes and hooks run in: the pass's context, with gradients off.
class BackwardScope {
 public:
  BackwardScope(AgentCore& agent, uint64_t context) : scope_(scope_of(agent, context)) {}

 private:
  static CallScope scope_of(AgentCore& agent, uint64_t context) {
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

void send_pass_message(AgentCore& agent, const PassAddress& address,
                       const Pass::Envelope& envelope) {
  DeviceMap way_back;
  if (const auto* gradient = std::get_if<Pass::Gradient>(&envelope.message);
      gradient != nullptr && gradient->value.defined() &&
      !(gradient->value.is_cpu() && envelope.device.is_cpu())) {
    way_back.emplace_back(gradient->value.device(), envelope.device);
  }
  Writer out = agent.make_writer();
  out.set_device_map(way_back);
  static std::atomic<uint64_t> sent = 0;  // Only a trace needs the id, to pair the two ends.
  out.message().header = make_header(ServiceId::Autograd, 0, ++sent);
  out.write(address);
  out.write(envelope.message);
  out.check_size();
  agent.route_device_tensors(envelope.to, out.message());
  agent.send(envelope.to, std::move(out).take());
}

PassRunner::PassRunner(AgentCore& agent, const PassAddress& address, std::shared_ptr<Tape> tape)
    : agent_(agent),
      address_(address),
      pass_(std::move(tape), agent.rank(), creator_of(address.pass)),
      attended_(creator_of(address.pass) == agent.rank()) {}

void PassRunner::lead(Roots roots, bool retain_graph, Duration timeout) {
  const Deadline deadline = deadline_after(timeout);
  static const auto& operation = *new FunctionInfo("backward");
  const Monitor::Span span(agent_.monitor(), operation, agent_.rank(), address_.context);
  const BackwardScope scope(agent_, address_.context);
  pass_.start(std::move(roots), retain_graph);
  for (work(); !pass_.over(); work()) {
    wait_for_mail(deadline, timeout);
  }
  const std::optional<PassFailure> failed = pass_.failure();
  if (!failed) {
    return;
  }
  // Reports may still come, and the pool answers them from now on.
  agent_.pool().submit([self = shared_from_this()] { self->attend(); });
  const std::string what = operation.name + (failed->node.empty() ? "" : " of " + failed->node);
  std::rethrow_exception(failed->failure.to_exception(what, agent_.members().name(failed->worker)));
}

void PassRunner::attend() {
  const BackwardScope scope(agent_, address_.context);
  for (bool has_mail = true; has_mail;) {
    work();
    const std::scoped_lock lock(mutex_);
    has_mail = attended_ = !mailbox_.empty();
  }
}

void PassRunner::post(Inbound message) {
  enqueue([this, message = std::move(message)]() mutable {
    auto content = unpack<Pass::Message>(message.in);
    check_ranks(content, agent_.members());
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
  const bool was_attended = std::exchange(attended_, true);
  const FuturePtr wakeup = std::move(wakeup_);
  lock.unlock();
  if (wakeup) {
    wakeup->set_value({});
  } else if (!was_attended) {
    agent_.pool().submit([self = shared_from_this()] { self->attend(); });
  }
}

void PassRunner::work() {
  send_outbox();
  while (read_mail() || pass_.runnable()) {
    if (pass_.runnable()) {
      run_nodes();
    }
  }
  pass_.report_progress();
  fail_if_a_peer_is_lost();
  send_outbox();
  if (pass_.succeeded()) {
    agent_.service<Contexts>().forget(address_);
  }
}

void PassRunner::run_nodes() try {
  static const auto& operation = *new FunctionInfo("backward nodes");
  const Monitor::Span span(agent_.monitor(), operation, creator_of(address_.pass),
                           address_.context);
  auto callbacks = run_in_graph_task(pass_.retains_graph(), [this] {
    // libtorch moves a deeply nested pass to another thread, which the scope does not follow.
    std::optional<BackwardScope> scope;
    if (current_scope().context != address_.context) {
      scope.emplace(agent_, address_.context);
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
  pass_.fail({agent_.rank(), Failure::thrown(std::current_exception())});
}

bool PassRunner::read_mail() {
  std::unique_lock lock(mutex_);
  std::vector<Task> events = std::exchange(mailbox_, {});
  lock.unlock();
  for (Task& event : events) {
    try {
      event();
    } catch (...) {
      pass_.fail({agent_.rank(), Failure::raised(std::current_exception())});
    }
    send_outbox();
  }
  return !events.empty();
}

void PassRunner::send_outbox() {
  for (auto outbox = pass_.take_outbox(); !outbox.empty(); outbox = pass_.take_outbox()) {
    for (const Pass::Envelope& envelope : outbox) {
      try {
        send_pass_message(agent_, address_, envelope);
      } catch (...) {
        Failure failure = Failure::raised(std::current_exception());
        failure.message = "cannot send a gradient: " + failure.message;
        pass_.fail({agent_.rank(), std::move(failure)});
      }
    }
  }
}

void PassRunner::fail_if_a_peer_is_lost() {
  const Membership& members = agent_.members();
  for (const Rank peer : pass_.peers()) {
    if (members.is_lost(peer)) {
      pass_.fail({peer, members.failure_from_loss(peer)});
      return;
    }
  }
}

void PassRunner::wait_for_mail(Deadline deadline, Duration timeout) try {
  const auto wakeup = std::make_shared<FutureState>(agent_.shared_from_this());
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
  pass_.fail({agent_.rank(), {ErrorKind::Cancelled, error.what()}});
}

PassFailure PassRunner::timeout_failure(Duration timeout) const {
  std::set<Rank> awaited = pass_.awaited();
  awaited.erase(agent_.rank());
  std::string text = "timed out after " + to_text(timeout);
  for (const Rank rank : awaited) {
    text += (rank == *awaited.begin() ? ", waiting for " : " and ") + agent_.members().name(rank);
  }
  return {awaited.empty() ? agent_.rank() : *awaited.begin(), {ErrorKind::Timeout, text}};
}

}  // namespace tensorcall::detail
