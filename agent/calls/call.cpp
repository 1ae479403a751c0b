#include <c10/core/InferenceMode.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/call.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/agent/calls/scope_codec.h>
#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/wire/frame.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

Duration time_until(Deadline deadline) {
  return deadline == kNoDeadline
             ? Duration::zero()
             : std::max(std::chrono::ceil<Duration>(deadline - Clock::now()), Duration{1});
}

}  // namespace

Call::Call(const std::shared_ptr<AgentCore>& agent, const Target& target, const Header& header,
           const FunctionInfo& operation, CallStyle style)
    : Call(agent, Destination{agent->members().find(target), target.timeout}, header, operation,
           style) {}

Call::Call(const std::shared_ptr<AgentCore>& agent, Destination to, const Header& header,
           const FunctionInfo& operation, CallStyle style)
    : scope_(scope_for(agent)),
      operation_(operation),
      to_(to.rank),
      timeout_(to.timeout.value_or(agent->rpc_timeout())),
      started_(Clock::now()),
      deadline_(deadline_after(timeout_, started_)),
      // What fills the window may be waiting for a handler's blocking call too. Of those there are
      // no more than there are threads.
      waits_for_room_(style == CallStyle::Async ||
                      (style == CallStyle::Blocking && !scope_.cancellation)),
      blocks_a_handler_(style == CallStyle::Blocking && scope_.cancellation),
      out_(agent->make_writer()) {
  agent->check_running();
  note_thread_count();
  if (to_ == agent->rank()) {
    out_.set_lending(Lending::Never);
  } else if (style == CallStyle::Blocking) {
    out_.set_lending(Lending::OwnedMemory);
  }
  if (style == CallStyle::Blocking && !to.timeout) {
    inherited_ = scope_.cancellation.get();
    if (scope_.deadline != kNoDeadline) {
      deadline_ = scope_.deadline;
      timeout_ = time_until(deadline_);
    }
  }
  time_left_ = deadline_ == kNoDeadline ? Duration::zero() : timeout_;
  out_.message().header = header;
  if (const DevicePlan& devices = agent->devices(); !devices.maps().empty()) {
    if (const DeviceMap* map = devices.map_for(agent->members().info(to_))) {
      out_.set_device_map(*map);
    }
  }
  write_scope(out_, scope_, Modes::current());
}

Call Call::function(const std::shared_ptr<AgentCore>& agent, const Target& target,
                    const FunctionInfo& function, CallStyle style) {
  Call call(agent, target, make_header(ServiceId::Callee, 0), function, style);
  call.name_handler(function);
  return call;
}

void Call::name_handler(const FunctionInfo& function) {
  out_.write(function.id);
  out_.write(function.signature_hash);
}

std::exception_ptr Call::wait_until_sendable(Window window) {
  AgentCore& agent = *scope_.agent;
  const auto refusal = [&](const Failure& failure) {
    return failure.to_exception(operation_.name, agent.members().name(to_));
  };
  if (inherited_ != nullptr && inherited_->happened()) {
    return refusal({ErrorKind::Cancelled, "the call that it is part of was cancelled"});
  }
  // A handler's calls have a reserve, since what fills the window may be waiting for them.
  const bool reserve = scope_.cancellation != nullptr;
  auto& windows = agent.service<Windows>();
  if (waits_for_room_ && !windows.has_room(to_, window, reserve)) {
    if (const Waiting waiting; !windows.wait_for_room(to_, window, deadline_, reserve)) {
      return refusal({ErrorKind::Overloaded,
                      "for " + to_text(timeout_) + ", the calls that it has yet to finish filled " +
                          "limits.max_queued_bytes (" +
                          std::to_string(agent.limits().max_queued_bytes) + ")"});
    }
    time_left_ = time_until(deadline_);
  }
  // This is the last moment: what a finished message has attached waits for the peer or its loss.
  if (agent.members().standing(to_) == Membership::Standing::Leaving) {
    return refusal(agent.members().failure_from_loss(to_));
  }
  return nullptr;
}

FuturePtr Call::send(Decoder decode, std::shared_ptr<const void> held) && {
  AgentCore& agent = *scope_.agent;
  out_.check_size();
  auto future = std::make_shared<FutureState>(scope_.agent);
  const Window window = fits_frame(out_.message()) ? Window::SmallCalls : Window::LargeCalls;
  if (auto error = wait_until_sendable(window)) {
    agent.service<Caller>().count_refusal(operation_, to_, started_);
    future->set_error(std::move(error));
    return future;
  }
  auto borrowed = BorrowedMemory::guard(out_, agent);
  fill_in_terms(out_, {static_cast<uint64_t>(time_left_.count()), ticks_of(deadline_),
                       blocks_a_handler_, borrowed != nullptr});
  Message message = agent.finish(std::move(out_), to_, scope_);
  agent.service<Windows>().charge(to_, window, message);
  agent.service<Caller>().start(
      {future, decode, &operation_, to_, timeout_, started_, std::move(held), std::move(borrowed),
       c10::InferenceMode::is_enabled()},
      deadline_, std::move(message));
  if (inherited_ != nullptr) {
    inherited_->pass_on_to(future);
  }
  return future;
}

}  // namespace tensorcall::detail
