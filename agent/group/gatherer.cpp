#include <algorithm>

#include <tensorcall/agent/group/gatherer.h>
#include <tensorcall/base/text.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// A member's question and its answer share a lane. The leader thus has all questions by the time
// that it has all values, and answers them before its caller can change the list.
constexpr uint64_t kGatherLane = 1;

const FunctionInfo& barrier_operation() {
  static const auto& operation = *new FunctionInfo("barrier");
  return operation;
}

}  // namespace

Value Gatherer::all_gather(const GatherOptions& options, const Value& given,
                           const GatherType& type) {
  runtime_.check_running();
  deadline_after(options.timeout.value_or(Duration::zero()));  // A bad one must not use up a round.
  const std::vector<Rank> ranks = ranks_of(options);
  // The value stays in its mailbox after a timeout, and is part of the leader's own result.
  const Value mine = deep_copy(given, type.decode_one, limits_);
  const Bytes round = join_round(ranks, options.tag);
  if (members_.own_rank() != ranks.front()) {
    const FuturePtr all = ask({ranks.front(), options.timeout}, round, type.all, type.decode_all);
    post(round, mine, std::span(ranks).first(1));
    return all->value();
  }

  const auto others = std::span(ranks).subspan(1);
  Value all;
  try {
    std::vector<FuturePtr> parts;
    for (const Rank other : others) {
      parts.push_back(ask({other, options.timeout}, round, *mine.type, type.decode_one));
    }
    when_all(parts)->value();
    std::vector<Value> values{mine};
    for (const FuturePtr& part : parts) {
      values.push_back(part->value());
    }
    all = type.collect(values);
  } catch (...) {
    post(round, Failure::raised(std::current_exception()), others);
    throw;
  }
  post(round, all, others);
  return all;
}

std::vector<Rank> Gatherer::ranks_of(const GatherOptions& options) const {
  std::vector<Rank> ranks = options.members.empty() ? members_.visible() : std::vector<Rank>();
  for (const Target& member : options.members) {
    ranks.push_back(members_.find(member));
  }
  std::ranges::sort(ranks, {}, [&](Rank rank) { return members_.info(rank).rank; });
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  if (std::ranges::find(ranks, members_.own_rank()) == ranks.end()) {
    throw UsageError(runtime_.name() + " is not among the members that it wants to meet");
  }
  return ranks;
}

Bytes Gatherer::join_round(const std::vector<Rank>& ranks, const std::string& tag) {
  // Each member's messages name the round, so listing the members there would cost their square.
  const Bytes series = pack(std::tuple(ranks.size(), stable_hash(pack(ranks)), tag));
  const std::scoped_lock lock(mutex_);
  if (refusing_) {
    throw UsageError(runtime_.name() + " cannot join a barrier after shutdown()");
  }
  Bytes round = series + pack(rounds_joined_[series]++);
  mailboxes_[round].joined = true;
  return round;
}

FuturePtr Gatherer::ask(Destination member, const Bytes& round, const ValueType& type,
                        Decoder decode) {
  Call call(runtime_.shared_from_this(), member,
            {.service = ServiceId::Gather, .lane = kGatherLane}, barrier_operation(),
            CallStyle::Barrier);
  call.arguments().write(round);
  call.arguments().write(type.wire_name());
  return std::move(call).send(decode);
}

void Gatherer::post(const Bytes& round, const Result& content, std::span<const Rank> readers) {
  const auto* value = std::get_if<Value>(&content);
  Fence fence = value != nullptr ? fence_after(*value) : Fence();
  std::unique_lock lock(mutex_);
  Mailbox& mailbox = mailboxes_[round];
  mailbox.fence = std::move(fence);
  const auto waiting = std::move(mailbox.waiting);
  mailbox.content = content;
  for (const Rank reader : readers) {
    if (!members_.is_lost(reader)) {
      mailbox.readers.insert(reader);
    }
  }
  for (const RequestPtr& request : waiting) {
    mailbox.readers.erase(request->from());
  }
  if (mailbox.readers.empty()) {
    mailboxes_.erase(round);
  }
  lock.unlock();
  for (const RequestPtr& request : waiting) {
    answer(request, content);
  }
}

void Gatherer::on_message(Inbound message) {
  auto request = server_.open(std::move(message));
  server_.count_as(*request, barrier_operation());
  request->count_as_started();
  const auto round = request->arguments().read<Bytes>();
  std::unique_lock lock(mutex_);
  Mailbox& mailbox = mailboxes_[round];
  const bool refused = refusing_ && !mailbox.joined;
  mailbox.readers.erase(request->from());
  if (!refused && !mailbox.content) {
    mailbox.waiting.push_back(std::move(request));
    return;
  }
  Result content = mailbox.content.value_or(refusal());
  Fence fence = mailbox.fence;
  if (mailbox.readers.empty()) {
    mailboxes_.erase(round);
  }
  lock.unlock();
  answer(request, std::move(content), std::move(fence));
}

void Gatherer::answer(const RequestPtr& request, Result content, Fence fence) {
  runtime_.run_user_code(
      [this, request, content = std::move(content), fence = std::move(fence)]() mutable {
        fence.wait();
        try {
          const auto wanted = request->arguments().read<std::string>();
          if (const auto* value = std::get_if<Value>(&content);
              value != nullptr && value->type->wire_name() != wanted) {
            throw ProtocolError("it gathers " + value->type->wire_name() + ", not " + wanted);
          }
        } catch (const ProtocolError& error) {
          content = Failure{ErrorKind::Protocol, error.what()};
        }
        server_.reply(*request, std::move(content), kGatherLane);
      });
}

void Gatherer::on_peer_lost(Rank peer) {
  std::vector<Mailbox> finished;  // They can hold a user's values.
  std::unique_lock lock(mutex_);
  for (auto next = mailboxes_.begin(); next != mailboxes_.end();) {
    const auto entry = next++;
    Mailbox& mailbox = entry->second;
    mailbox.readers.erase(peer);
    const auto is_theirs = [&](const RequestPtr& request) { return request->from() == peer; };
    if (mailbox.content ? mailbox.readers.empty()
                        : !mailbox.joined && std::ranges::all_of(mailbox.waiting, is_theirs)) {
      finished.push_back(std::move(mailboxes_.extract(entry).mapped()));
    }
  }
  lock.unlock();
  if (!finished.empty()) {
    runtime_.run_user_code([finished = std::move(finished)] {});
  }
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
  return {ErrorKind::Cancelled, runtime_.name() + " is stopping and never joined it"};
}

void Gatherer::release() {
  std::unique_lock lock(mutex_);
  const auto released = std::exchange(mailboxes_, {});
  lock.unlock();
}

}  // namespace tensorcall::detail
