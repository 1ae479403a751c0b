#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>

#include <tensorcall/agent/calls/call.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/agent/group/gather.h>

namespace tensorcall::detail {

/// Barriers and all-gathers, made of calls to mailboxes.
///
/// In each round every member posts one value in a mailbox of its own. The lowest rank asks for the
/// others' values and posts the list; the others post their values and ask for the list. So whoever
/// waits has a call pending on the worker that it waits for, which fails if that one dies or stops.
///
/// Any thread may call any method. `mutex_` guards the tables.
class Gatherer final : public Service {
 public:
  Gatherer(Runtime& runtime, const Membership& members, Server& server, const Limits& limits)
      : runtime_(runtime), members_(members), server_(server), limits_(limits) {}

  /// Returns the members' values as a vector, in the order of their ranks.
  Value all_gather(const GatherOptions& options, const Value& given, const GatherType& type);
  /// The worker has asked to stop. Rounds that it has not joined fail from now on.
  void refuse_new_rounds();

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  void release() override;

 private:
  struct Mailbox {
    bool joined = false;
    std::optional<Result> content;
    Fence fence;
    std::vector<RequestPtr> waiting;
    /// These are the live members that have yet to ask for the content.
    std::set<Rank> readers;
  };

  std::vector<Rank> ranks_of(const GatherOptions& options) const;
  Bytes join_round(const std::vector<Rank>& ranks, const std::string& tag);
  FuturePtr ask(Destination member, const Bytes& round, const ValueType& type, Decoder decode);
  void post(const Bytes& round, const Result& content, std::span<const Rank> readers);
  /// `fence` is for a content that another thread has made.
  void answer(const RequestPtr& request, Result content, Fence fence = {});
  Failure refusal() const;

  Runtime& runtime_;
  const Membership& members_;
  Server& server_;
  const Limits& limits_;
  std::mutex mutex_;
  std::unordered_map<Bytes, uint64_t> rounds_joined_;
  std::unordered_map<Bytes, Mailbox> mailboxes_;
  bool refusing_ = false;
};

}  // namespace tensorcall::detail
