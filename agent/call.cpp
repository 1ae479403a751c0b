#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/call.h>
#include <tensorcall/agent/caller.h>
#include <tensorcall/agent/request.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

Call::Call(std::shared_ptr<AgentCore> agent, const Target& target, const Header& header,
           const FunctionInfo& operation, CallStyle style)
    : scope_(scope_for(std::move(agent))),
      operation_(operation),
      to_(scope_.agent->members().find(target).rank),
      timeout_(target.timeout.value_or(scope_.agent->rpc_timeout())),
      deadline_(deadline_after(timeout_)),
      out_(scope_.agent->limits()) {
  scope_.agent->check_running();
  if (style == CallStyle::Blocking && !target.timeout && scope_.deadline != kNoDeadline) {
    deadline_ = scope_.deadline;
    timeout_ = std::max(std::chrono::ceil<Duration>(deadline_ - Clock::now()), Duration{1});
  }
  out_.message().header = header;
  write_scope(out_, scope_, deadline_ == kNoDeadline ? Duration::zero() : timeout_);
}

Call Call::function(std::shared_ptr<AgentCore> agent, const Target& target,
                    const FunctionInfo& function, CallStyle style) {
  Call call(std::move(agent), target, make_header(ServiceId::Callee, 0), function, style);
  call.name_handler(function);
  return call;
}

void Call::name_handler(const FunctionInfo& function) {
  out_.write(function.id);
  out_.write(function.signature_hash);
}

FuturePtr Call::send(Decoder decode, std::shared_ptr<const void> held) && {
  AgentCore& agent = *scope_.agent;
  Message message = agent.seal(std::move(out_), to_, scope_);
  auto future = std::make_shared<FutureState>(scope_.agent);
  agent.service<Caller>().start({future, decode, &operation_, to_, timeout_, std::move(held)},
                                deadline_, std::move(message));
  return future;
}

}  // namespace tensorcall::detail
