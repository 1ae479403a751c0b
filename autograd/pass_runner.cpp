#include <algorithm>
#include <atomic>
#include <map>

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/context_tracker.h>
#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/pass_runner.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::microseconds kLongestOutboxDelay{50};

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

/// Returns the message's gradient, or an undefined tensor.
at::Tensor gradient_in(const Pass::Message& message) {
  const auto* gradient = std::get_if<Pass::Gradient>(&message);
  return gradient != nullptr ? gradient->value : at::Tensor();
}

/// A gradient that does not go in a message's body would hold up whatever went with it. One
/// that nearly fills a message would have no room for it.
bool must_go_alone(const Pass::Envelope& envelope, const Limits& limits) {
  const uint64_t most_bytes =
      std::min<uint64_t>(kMaxInlineTensorBytes, limits.max_message_bytes / 2);
  const at::Tensor gradient = gradient_in(envelope.message);
  return gradient.defined() &&
         !(gradient.is_cpu() && envelope.device.is_cpu() && gradient.layout() == at::kStrided &&
           !gradient.is_nested() && gradient.nbytes() <= most_bytes);
}

bool is_about_marking(const Pass::Envelope& envelope) {
  return std::holds_alternative<Pass::Mark>(envelope.message) ||
         std::holds_alternative<Pass::Marked>(envelope.message) ||
         std::holds_alternative<Pass::MarkingOver>(envelope.message);
}

}  // namespace

void send_pass_messages(Messenger& messenger, const PassAddress& address, Rank to,
                        const std::vector<Pass::Message>& messages, c10::Device device) {
  DeviceMap way_back;
  if (const at::Tensor gradient = gradient_in(messages.front());
      gradient.defined() && !(gradient.is_cpu() && device.is_cpu())) {
    way_back.emplace_back(gradient.device(), device);
  }
  Writer out = messenger.make_writer();
  out.set_device_map(way_back);
  static std::atomic<uint64_t> sent = 0;  // Only a trace needs the id, to pair the two ends.
  out.message().header = make_header(ServiceId::Autograd, 0, ++sent);
  out.write(address);
  out.write(messages);
  out.check_size();
  messenger.fence_device_tensors(to, out.message());
  messenger.send(to, std::move(out).take());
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
    for (Pass::Message& content : unpack<std::vector<Pass::Message>>(message.in)) {
      check_ranks(content, host_.members);
      pass_.receive(message.from, std::move(content));
    }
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
    host_.runtime.pool().submit([self = shared_from_this()] { self->attend(); });
  }
}

void PassRunner::work() {
  read_mail();
  while (pass_.runnable()) {
    run_nodes();
  }
  pass_.report_progress();
  fail_if_a_peer_is_lost();
  send_outbox();
  if (pass_.succeeded()) {
    host_.on_success(address_);
  }
}

void PassRunner::run_nodes() try {
  static const auto& operation = *new FunctionInfo("backward nodes");
  const Monitor::Span span(host_.monitor, operation, creator_of(address_.pass), address_.context);
  run_steps(/*is_in_graph_task=*/false);  // A graph task costs more than a small node.
  if (!pass_.runnable()) {
    return;
  }
  auto callbacks = run_in_graph_task(pass_.retains_graph(), [&] {
    // libtorch moves a deeply nested pass to another thread, which the scope does not follow.
    std::optional<BackwardScope> scope;
    if (current_scope().context != address_.context) {
      scope.emplace(host_.runtime, address_.context);
    }
    run_steps(/*is_in_graph_task=*/true);
  });
  for (std::function<void()>& callback : callbacks) {
    pass_.at_end(std::move(callback));
  }
} catch (...) {
  pass_.fail({host_.members.own_rank(), Failure::thrown(std::current_exception())});
}

void PassRunner::run_steps(bool is_in_graph_task) {
  while (pass_.runnable()) {
    if (!pass_.outbox().empty() && !outbox_can_wait()) {
      send_outbox();
    } else if (is_in_graph_task || !pass_.next_step_is_foreign()) {
      pass_.step();
      read_mail();
    } else {
      return;
    }
  }
}

void PassRunner::read_mail() {
  std::unique_lock lock(mutex_);
  std::vector<Task> events = std::exchange(mailbox_, {});
  lock.unlock();
  for (Task& event : events) {
    try {
      event();
    } catch (...) {
      pass_.fail({host_.members.own_rank(), Failure::raised(std::current_exception())});
    }
  }
}

bool PassRunner::outbox_can_wait() {
  const Deadline now = Clock::now();
  outbox_due_ = std::min(outbox_due_, now + kLongestOutboxDelay);
  return now < outbox_due_ && !pass_.next_step_is_foreign() &&
         std::ranges::all_of(pass_.outbox(), is_about_marking);
}

void PassRunner::send_outbox() {
  outbox_due_ = kNoDeadline;
  const auto send = [this](Rank to, const std::vector<Pass::Message>& messages, c10::Device on) {
    try {
      send_pass_messages(host_.messenger, address_, to, messages, on);
    } catch (...) {
      pass_.fail_to_send(Failure::raised(std::current_exception()));
    }
  };
  while (!pass_.outbox().empty()) {
    std::map<Rank, std::vector<Pass::Message>> joined;
    std::vector<Pass::Envelope> alone;
    for (Pass::Envelope& envelope : pass_.take_outbox()) {
      if (must_go_alone(envelope, host_.messenger.limits())) {
        alone.push_back(std::move(envelope));
      } else {
        joined[envelope.to].push_back(std::move(envelope.message));
      }
    }
    for (const auto& [to, messages] : joined) {
      send(to, messages, c10::kCPU);
    }
    for (const Pass::Envelope& envelope : alone) {
      send(envelope.to, {envelope.message}, envelope.device);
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
