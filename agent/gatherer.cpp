#include <set>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/call.h>
#include <tensorcall/agent/gatherer.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// A member's question and its answer share a lane. The leader thus has all questions by the time
// that it has all values, and answers them before its caller can change the list.
constexpr uint64_t kGatherLane = 1;

}  // namespace

Value all_gather(AgentCore& agent, const GatherOptions& options, const Value& mine,
                 const GatherType& type) {
  return agent.service<Gatherer>().all_gather(options, mine, type);
}

Value Gatherer::all_gather(const GatherOptions& options, const Value& mine,
                           const GatherType& type) {
  agent_.check_running();
  deadline_after(options.timeout.value_or(Duration::zero()));  // A bad one must not use up a round.
  const std::vector<Rank> ranks = ranks_of(options);
  const Bytes round = join_round(ranks, options.tag);
  if (agent_.rank() != ranks.front()) {
    const FuturePtr all = ask({ranks.front(), options.timeout}, round, type.all, type.decode_all);
    post(round, mine, 1);
    return all->value();
  }

  const size_t others = ranks.size() - 1;
  std::vector<Value> values{mine};
  try {
    std::vector<FuturePtr> parts;
    for (size_t i = 1; i <= others; ++i) {
      parts.push_back(ask({ranks[i], options.timeout}, round, *mine.type, type.decode_one));
    }
    when_all(parts)->value();
    for (const FuturePtr& part : parts) {
      values.push_back(part->value());
    }
  } catch (...) {
    post(round, Failure::raised(std::current_exception()), others);
    throw;
  }
  Value all = type.collect(values);
  post(round, all, others);
  return all;
}

std::vector<Rank> Gatherer::ranks_of(const GatherOptions& options) const {
  const Membership& members = agent_.members();
  std::set<Rank> ranks;
  for (const Target& member : options.members) {
    ranks.insert(members.find(member).rank);
  }
  for (Rank rank = 0; options.members.empty() && rank < members.size(); ++rank) {
    ranks.insert(rank);
  }
  if (!ranks.contains(agent_.rank())) {
    throw UsageError(members.self().name + " is not among the members that it wants to meet");
  }
  return {ranks.begin(), ranks.end()};
}

Bytes Gatherer::join_round(const std::vector<Rank>& ranks, const std::string& tag) {
  const Bytes series = pack(std::pair(ranks, tag));
  const std::scoped_lock lock(mutex_);
  if (refusing_) {
    throw UsageError(agent_.members().self().name + " cannot join a barrier after shutdown()");
  }
  Bytes round = series + pack(rounds_joined_[series]++);
  mailboxes_[round].joined = true;
  return round;
}

FuturePtr Gatherer::ask(const Target& target, const Bytes& round, const ValueType& type,
                        Decoder decode) {
  static const auto& operation = *new FunctionInfo("barrier");
  Call call(agent_.shared_from_this(), target, {.service = kService, .lane = kGatherLane},
            operation, CallStyle::Async);
  call.arguments().write(round);
  call.arguments().write(type.wire_name());
  return std::move(call).send(decode);
}

void Gatherer::post(const Bytes& round, const Result& content, size_t readers) {
  std::unique_lock lock(mutex_);
  Mailbox& mailbox = mailboxes_[round];
  const auto waiting = std::move(mailbox.waiting);
  mailbox.content = content;
  mailbox.readers += static_cast<int64_t>(readers);
  if (mailbox.readers <= 0) {
    mailboxes_.erase(round);
  }
  lock.unlock();
  for (const RequestPtr& request : waiting) {
    answer(request, content);
  }
}

void Gatherer::on_message(Inbound message) {
  auto request = std::make_shared<Request>(agent_, std::move(message));
  const auto round = request->arguments().read<Bytes>();
  std::unique_lock lock(mutex_);
  Mailbox& mailbox = mailboxes_[round];
  const bool refused = refusing_ && !mailbox.joined;
  --mailbox.readers;
  if (!refused && !mailbox.content) {
    mailbox.waiting.push_back(std::move(request));
    return;
  }
  Result content = mailbox.content.value_or(refusal());
  if (mailbox.readers <= 0) {
    mailboxes_.erase(round);
  }
  lock.unlock();
  answer(request, std::move(content));
}

void Gatherer::answer(const RequestPtr& request, Result content) {
  agent_.run_user_code([request, content = std::move(content)]() mutable {
    try {
      const auto wanted = request->arguments().read<std::string>();
      if (const auto* value = std::get_if<Value>(&content);
          value != nullptr && value->type->wire_name() != wanted) {
        throw ProtocolError("it gathers " + value->type->wire_name() + ", not " + wanted);
      }
    } catch (const ProtocolError& error) {
      content = Failure{ErrorKind::Protocol, error.what()};
    }
    request->reply(std::move(content), kGatherLane);
  });
}

void Gatherer::refuse_new_rounds() {
  std::vector<RequestPtr> refused;
  {
    const std::scoped_lock lock(mutex_);
    refusing_ = true;
    std::erase_if(mailboxes_, [&](const auto& entry) {
      const Mailbox& mailbox = entry.second;
      if (!mailbox.joined) {
        refused.insert(refused.end(), mailbox.waiting.begin(), mailbox.waiting.end());
      }
      return !mailbox.joined;
    });
  }
  for (const RequestPtr& request : refused) {
    answer(request, refusal());
  }
}

Failure Gatherer::refusal() const {
  return {ErrorKind::Cancelled, agent_.members().self().name + " is stopping and never joined it"};
}

void Gatherer::release() {
  std::unique_lock lock(mutex_);
  const auto released = std::exchange(mailboxes_, {});
  lock.unlock();
}

}  // namespace tensorcall::detail
