#pragma once

#include <functional>

#include <tensorcall/agent/calls/request.h>
#include <tensorcall/agent/calls/service.h>

namespace tensorcall::detail {

/// Runs the registered functions and constructors that peers call.
class Callee final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Callee;

  explicit Callee(AgentCore& agent) : agent_(agent) {}

  /// Queues the function that the request names next. `finish` gets its result, exactly once.
  void serve(const RequestPtr& request, std::function<void(Result)> finish);

  void on_message(Inbound message) override;

 private:
  AgentCore& agent_;
};

}  // namespace tensorcall::detail
