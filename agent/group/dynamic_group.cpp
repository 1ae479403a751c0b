#include <algorithm>
#include <set>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/group/dynamic_group.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

using Standing = Membership::Standing;

/// It is through these messages that members come to know each other.
Message group_message(const Header& header, Bytes body) {
  return {.header = header, .body = std::move(body), .precedes_introduction = true};
}

/// Why the two cannot both be members. Empty if they can.
std::string conflict_between(const WorkerInfo& member, const WorkerInfo& newcomer) {
  if (member.name == newcomer.name) {
    return "a live member is named '" + member.name + "' already";
  }
  if (member.rank == newcomer.rank) {
    return "rank " + std::to_string(member.rank) + " is taken by '" + member.name + "'";
  }
  return "";
}

}  // namespace

struct DynamicGroup::Welcome {
  /// Why the newcomer may not join. Empty if it may.
  std::string conflict;
  bool has_joined = false;
  std::vector<Rank> live_members;
};

DynamicGroup::DynamicGroup(AgentCore& agent, std::unique_ptr<Directory> directory)
    : agent_(agent), store_(std::move(directory)) {
  for (const Listing& listing : store_.directory().earlier_members()) {
    learn_of(listing);
  }
}

void DynamicGroup::learn_of(const Listing& listing) {
  check_worker_name(listing.contact.name);
  agent_.transport().add_peer(listing.id, listing.contact);
  agent_.members().introduce(listing.id, {listing.contact.name, listing.rank},
                             listing.contact.endpoint);
}

void DynamicGroup::join() {
  std::vector<Rank> earlier;
  for (const Listing& listing : store_.directory().earlier_members()) {
    earlier.push_back(listing.id);
  }
  std::set<Rank> live;
  for (auto& [member, body] :
       wait_for(ask(earlier, Kind::Introduce, pack(store_.directory().self())))) {
    const auto welcome = unpack<Welcome>(std::move(body));
    if (!welcome.conflict.empty()) {
      throw UsageError("cannot join the group: " + printable(welcome.conflict));
    }
    live.insert(welcome.live_members.begin(), welcome.live_members.end());
  }
  {
    // Whoever is introduced from now on learns it from the welcome, and the rest are told.
    const std::scoped_lock lock(mutex_);
    joined_ = true;
  }
  wait_for(ask(others(), Kind::Joined, {}));

  std::erase_if(earlier, [&](Rank member) { return live.contains(member); });
  store_.directory().finish_joining(earlier);
  store_.start();
}

std::map<Rank, FuturePtr> DynamicGroup::announce_leaving() {
  {
    const std::scoped_lock lock(mutex_);
    leaving_ = true;
  }
  store_.stop();  // First, so that another member has it by the time that this one is gone.
  return ask(others(), Kind::Leaving, {});
}

std::vector<Rank> DynamicGroup::others() const {
  std::vector<Rank> ranks = agent_.members().list(Standing::Introduced, Standing::Leaving);
  std::erase(ranks, agent_.rank());
  return ranks;
}

std::map<Rank, FuturePtr> DynamicGroup::ask(const std::vector<Rank>& ranks, Kind question,
                                            const Bytes& body) {
  std::map<Rank, FuturePtr> answers;
  for (const Rank member : ranks) {
    std::unique_lock lock(mutex_);
    if (!agent_.stopped() && !agent_.members().is_lost(member)) {
      answers[member] = questions_[{member, question}] = std::make_shared<FutureState>();
      lock.unlock();
      agent_.send(member, group_message(make_header(kService, question), body));
    }
  }
  return answers;
}

void DynamicGroup::answer(Rank to, Kind question, Bytes body) {
  const Header header = make_header(kService, Kind::Answer, static_cast<uint64_t>(question));
  agent_.send(to, group_message(header, std::move(body)));
}

std::vector<FuturePtr> DynamicGroup::take_questions(Rank member, std::optional<Kind> question) {
  std::vector<FuturePtr> taken;
  const std::scoped_lock lock(mutex_);
  for (const Kind kind : {Kind::Introduce, Kind::Joined, Kind::Leaving}) {
    if (question.value_or(kind) != kind) {
      continue;
    }
    if (auto node = questions_.extract({member, kind})) {
      taken.push_back(std::move(node.mapped()));
    }
  }
  return taken;
}

std::map<Rank, Bytes> DynamicGroup::wait_for(const std::map<Rank, FuturePtr>& answers) {
  std::map<Rank, Bytes> bodies;
  for (const auto& [member, future] : answers) {
    if (!future->wait_until(store_.directory().deadline())) {
      const std::string& name = agent_.members().name(member);
      throw TimeoutError("joining the group timed out after " +
                             to_text(store_.directory().config().timeout) + ", waiting for " + name,
                         name);
    }
    if (const Value& value = future->value(); value.object) {
      bodies[member] = value.as<Bytes>();
    }
  }
  return bodies;
}

void DynamicGroup::on_message(Inbound message) {
  Reader& in = message.in;
  switch (static_cast<Kind>(in.header().kind)) {
    case Kind::Introduce:
      return on_introduction(message.from, unpack<Listing>(in));
    case Kind::Joined:
      admit(message.from);
      return answer(message.from, Kind::Joined);
    case Kind::Leaving:
      return on_leaving(message.from);
    case Kind::Answer:
      return on_answer(message.from, static_cast<Kind>(in.header().id),
                       Bytes(in.view(in.remaining())));
  }
  Reader::fail("it is of an unknown kind");
}

void DynamicGroup::on_introduction(Rank from, const Listing& listing) {
  if (listing.id != from || agent_.members().contains(from)) {
    Reader::fail("a newcomer has the id of another");
  }
  Welcome welcome;
  {
    const std::scoped_lock lock(mutex_);
    learn_of(listing);
    store_.add_member(listing);
    welcome.has_joined = joined_ && !leaving_;
    if (!leaving_) {
      welcome.conflict = conflict_between(agent_.members().self(), agent_.members().info(from));
    }
  }
  welcome.live_members = agent_.members().list(Standing::Introduced, Standing::Leaving);
  answer(from, Kind::Introduce, pack(welcome));
}

void DynamicGroup::on_answer(Rank from, Kind question, Bytes body) {
  if (question == Kind::Introduce) {
    if (const auto welcome = unpack<Welcome>(body);
        welcome.has_joined && welcome.conflict.empty()) {
      admit(from);
    }
  }
  for (const FuturePtr& future : take_questions(from, question)) {
    future->set_value(make_value<Bytes>(body));
  }
}

void DynamicGroup::admit(Rank member) {
  Membership& members = agent_.members();
  const WorkerInfo& newcomer = members.info(member);
  const auto clashes = [&](Rank other) {
    return !conflict_between(members.info(other), newcomer).empty();
  };
  if (members.standing(member) != Standing::Introduced || clashes(agent_.rank())) {
    return;
  }
  // Of two that clash, the later has found the earlier dead, which this worker has yet to notice.
  std::vector<Rank> rivals = members.list(Standing::Present, Standing::Present);
  std::erase_if(rivals, [&](Rank other) { return !clashes(other); });
  if (std::ranges::any_of(rivals, [&](Rank other) { return other > member; })) {
    return;
  }
  for (const Rank other : rivals) {
    agent_.transport().drop_peer(other, "another worker has taken its name or rank");
  }
  members.admit(member);
  agent_.monitor().on_join(member);
  agent_.events().post_join(newcomer);
}

void DynamicGroup::on_leaving(Rank from) {
  agent_.note_leaving(from);
  std::vector<FuturePtr> awaited = agent_.service<Caller>().pending_calls(from);
  awaited.push_back(store_.suspect_vacancy());
  when_all_end(awaited)->on_done(
      [agent = agent_.shared_from_this(), this, from] { answer(from, Kind::Leaving); });
}

void DynamicGroup::on_peer_lost(Rank peer) {
  for (const FuturePtr& future : take_questions(peer, std::nullopt)) {
    future->set_value({});
  }
  store_.suspect_vacancy();
}

void DynamicGroup::on_stop() {
  std::unique_lock lock(mutex_);
  const auto questions = std::exchange(questions_, {});
  lock.unlock();
  for (const auto& [key, future] : questions) {
    future->set_value({});
  }
  store_.stop();
}

}  // namespace tensorcall::detail
