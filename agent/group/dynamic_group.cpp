#include <algorithm>
#include <set>

#include <tensorcall/agent/group/dynamic_group.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

using Standing = Membership::Standing;

/// It is through these messages that members come to know each other.
Message group_message(const Header& header, Bytes body) {
  return {.header = header, .body = std::move(body), .precedes_introduction = true};
}

/// Returns why the two cannot both be members, or nothing if they can.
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
  /// This says why the newcomer may not join, and is empty if it may.
  std::string conflict;
  bool has_joined = false;
  std::vector<Rank> live_members;
};

DynamicGroup::DynamicGroup(Runtime& runtime, Membership& members, Transport& transport,
                           Messenger& messenger, Client& client, MemberEvents& events,
                           std::unique_ptr<Directory> directory)
    : runtime_(runtime),
      members_(members),
      transport_(transport),
      messenger_(messenger),
      client_(client),
      events_(events),
      store_(std::move(directory)) {
  for (const Listing& listing : store_.directory().earlier_members()) {
    learn_of(listing);
  }
}

void DynamicGroup::learn_of(const Listing& listing) {
  check_worker_name(listing.contact.name);
  transport_.add_peer(listing.id, listing.contact);
  members_.introduce(listing.id, {listing.contact.name, listing.rank}, listing.contact.endpoint);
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
  std::vector<Rank> ranks = members_.list(Standing::Introduced, Standing::Leaving);
  std::erase(ranks, members_.own_rank());
  return ranks;
}

std::map<Rank, FuturePtr> DynamicGroup::ask(const std::vector<Rank>& ranks, Kind question,
                                            const Bytes& body) {
  std::map<Rank, FuturePtr> answers;
  for (const Rank member : ranks) {
    std::unique_lock lock(mutex_);
    if (!runtime_.stopped() && !members_.is_lost(member)) {
      answers[member] = questions_[{member, question}] = std::make_shared<FutureState>();
      lock.unlock();
      messenger_.send(member, group_message(make_header(ServiceId::Group, question), body));
    }
  }
  return answers;
}

void DynamicGroup::answer(Rank to, Kind question, Bytes body) {
  const Header header =
      make_header(ServiceId::Group, Kind::Answer, static_cast<uint64_t>(question));
  messenger_.send(to, group_message(header, std::move(body)));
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
      const std::string& name = members_.name(member);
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
  if (listing.id != from || members_.contains(from)) {
    Reader::fail("a newcomer has the id of another");
  }
  Welcome welcome;
  {
    const std::scoped_lock lock(mutex_);
    learn_of(listing);
    store_.add_member(listing);
    welcome.has_joined = joined_ && !leaving_;
    if (!leaving_) {
      welcome.conflict = conflict_between(members_.self(), members_.info(from));
    }
  }
  welcome.live_members = members_.list(Standing::Introduced, Standing::Leaving);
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
  const WorkerInfo& newcomer = members_.info(member);
  const auto clashes = [&](Rank other) {
    return !conflict_between(members_.info(other), newcomer).empty();
  };
  if (members_.standing(member) != Standing::Introduced || clashes(members_.own_rank())) {
    return;
  }
  // Of two that clash, the later has found the earlier dead, which this worker has yet to notice.
  std::vector<Rank> rivals = members_.list(Standing::Present, Standing::Present);
  std::erase_if(rivals, [&](Rank other) { return !clashes(other); });
  if (std::ranges::any_of(rivals, [&](Rank other) { return other > member; })) {
    return;
  }
  for (const Rank other : rivals) {
    transport_.drop_peer(other, "another worker has taken its name or rank");
  }
  members_.admit(member);
  events_.report_join(member);
}

void DynamicGroup::on_leaving(Rank from) {
  const bool was_present = members_.standing(from) == Standing::Present;
  if (members_.takes_calls(from)) {
    members_.mark_leaving(from);
    client_.on_credit(from);  // Calls that wait for room in its window are refused now.
  }
  if (was_present) {
    events_.report_loss(from);
  }
  std::vector<FuturePtr> awaited = client_.pending_calls(from);
  awaited.push_back(store_.suspect_vacancy());
  when_all_end(awaited)->on_done(
      [agent = runtime_.shared_from_this(), this, from] { answer(from, Kind::Leaving); });
}

void DynamicGroup::on_peer_lost(Rank peer) {
  for (const FuturePtr& future : take_questions(peer, std::nullopt)) {
    future->set_value({});
  }
  store_.remove_member(peer);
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
