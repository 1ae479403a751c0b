#include <tensorcall/agent/calls/callee.h>
#include <tensorcall/rpc/agent_core.h>

namespace tensorcall::detail {

void Callee::on_message(Inbound message) {
  const auto request = std::make_shared<Request>(agent_, std::move(message));
  serve(request, [request](Result result) { request->reply(std::move(result)); });
}

void Callee::serve(const RequestPtr& request, std::function<void(Result)> finish) {
  if (auto failure = request->find_handler()) {
    finish(std::move(*failure));
    return;
  }
  submit_call(*request, [request, finish = std::move(finish)]() mutable {
    request->run({}, std::move(finish));
  });
}

}  // namespace tensorcall::detail
