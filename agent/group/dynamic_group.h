#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/group/member_events.h>
#include <tensorcall/agent/group/store_keeper.h>

namespace tensorcall::detail {

/// How members come and go. No member leads: a newcomer deals with each of the others itself.
///
///     newcomer                    each member listed before it
///     Introduce(listing)   ->     learns how to reach it
///                          <-     Answer(welcome, or a conflict of name or rank)
///     Joined               ->     shows it to its users
///                          <-     Answer
///
/// So by the time that anyone can call the newcomer or pass on its references, all know of it.
///
///     leaver                      each member
///     Leaving              ->     starts no more calls to it
///                          <-     Answer, once those under way are over
///
/// One thread joins, and one leaves. `mutex_` guards the state.
class DynamicGroup final : public Service {
 public:
  DynamicGroup(Runtime& runtime, Membership& members, Transport& transport, Messenger& messenger,
               Client& client, MemberEvents& events, std::unique_ptr<Directory> directory);

  /// Returns when all live members have admitted this one. The agent must be receiving already.
  void join();
  /// Each future is done once its member expects nothing more of this one.
  std::map<Rank, FuturePtr> announce_leaving();

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;

 private:
  enum class Kind : uint8_t { Introduce, Joined, Leaving, Answer };
  struct Welcome;

  /// A future has the body of the answer, or no value if the member is lost first.
  std::map<Rank, FuturePtr> ask(const std::vector<Rank>& ranks, Kind question, const Bytes& body);
  void answer(Rank to, Kind question, Bytes body = {});
  /// With no `question`, this takes all that wait on the member.
  std::vector<FuturePtr> take_questions(Rank member, std::optional<Kind> question);
  std::map<Rank, Bytes> wait_for(const std::map<Rank, FuturePtr>& answers);
  std::vector<Rank> others() const;

  void learn_of(const Listing& listing);
  void on_introduction(Rank from, const Listing& listing);
  void on_answer(Rank from, Kind question, Bytes body);
  void on_leaving(Rank from);
  void admit(Rank member);

  Runtime& runtime_;
  Membership& members_;
  Transport& transport_;
  Messenger& messenger_;
  Client& client_;
  MemberEvents& events_;

  std::mutex mutex_;
  bool joined_ = false;
  bool leaving_ = false;
  std::map<std::pair<Rank, Kind>, FuturePtr> questions_;

  StoreKeeper store_;
};

}  // namespace tensorcall::detail
