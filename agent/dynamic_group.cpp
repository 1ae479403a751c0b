#include <set>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/caller.h>
#include <tensorcall/agent/dynamic_group.h>
#include <tensorcall/transport/log.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

using Standing = Membership::Standing;

// Shorter than a process takes to start, or a restarted one would find no store and found a group.
constexpr std::chrono::milliseconds kStoreWatchInterval{100};

}  // namespace

struct DynamicGroup::Welcome {
  /// Why the newcomer may not join. Empty if it may.
  std::string conflict;
  bool has_joined = false;
  std::vector<Rank> live_members;
};

DynamicGroup::DynamicGroup(AgentCore& agent, std::unique_ptr<Directory> directory)
    : agent_(agent), directory_(std::move(directory)) {
  for (const Listing& listing : directory_->earlier_members()) {
    learn_of(listing);
  }
}

void DynamicGroup::learn_of(const Listing& listing) {
  check_worker_name(listing.contact.name);
  agent_.transport().add_peer(listing.id, listing.contact);
  agent_.members().introduce(listing.id, {listing.contact.name, listing.rank});
}

void DynamicGroup::join() {
  std::vector<Rank> earlier;
  for (const Listing& listing : directory_->earlier_members()) {
    earlier.push_back(listing.id);
  }
  std::set<Rank> live;
  for (auto& [member, body] : wait_for(ask(earlier, Kind::Introduce, pack(directory_->self())))) {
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
  const std::scoped_lock lock(store_mutex_);
  directory_->finish_joining(earlier);
  has_used_store_ = true;
}

std::map<Rank, FuturePtr> DynamicGroup::announce_leaving() {
  {
    // First, so that another member has the store by the time that this one is gone.
    const std::scoped_lock lock(mutex_, store_mutex_);
    leaving_ = true;
    directory_->close();
  }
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
      agent_.send(member, {make_header(kService, question), body});
    }
  }
  return answers;
}

void DynamicGroup::answer(Rank to, Kind question, Bytes body) {
  agent_.send(
      to, {make_header(kService, Kind::Answer, static_cast<uint64_t>(question)), std::move(body)});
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

std::map<Rank, Bytes> DynamicGroup::wait_for(const std::map<Rank, FuturePtr>& answers) const {
  std::map<Rank, Bytes> bodies;
  for (const auto& [member, future] : answers) {
    if (!future->wait_until(directory_->deadline())) {
      const std::string& name = agent_.members().name(member);
      throw TimeoutError("joining the group timed out after " +
                             to_text(directory_->config().timeout) + ", waiting for " + name,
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
  const WorkerInfo& self = agent_.members().self();
  Welcome welcome;
  {
    const std::scoped_lock lock(mutex_);
    learn_of(listing);
    later_members_.push_back(listing);
    welcome.has_joined = joined_ && !leaving_;
    if (!leaving_ && listing.contact.name == self.name) {
      welcome.conflict = "a live member is named '" + self.name + "' already";
    } else if (!leaving_ && listing.rank == self.rank) {
      welcome.conflict = "rank " + std::to_string(self.rank) + " is taken by '" + self.name + "'";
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
    return members.name(other) == newcomer.name || members.info(other).rank == newcomer.rank;
  };
  if (members.standing(member) != Standing::Introduced || clashes(agent_.rank())) {
    return;
  }
  // The newcomer has found such a one dead or leaving, which this worker has yet to notice.
  for (const Rank other : members.list(Standing::Present, Standing::Present)) {
    if (clashes(other)) {
      agent_.transport().drop_peer(other, "another worker has taken its name or rank");
    }
  }
  members.admit(member);
  agent_.events().post_join(newcomer);
}

void DynamicGroup::on_leaving(Rank from) {
  agent_.note_leaving(from);
  const FuturePtr calls = when_all_end(agent_.service<Caller>().pending_calls(from));
  calls->on_done([agent = agent_.shared_from_this(), this, from] {
    agent->pool().submit([agent, this, from] {
      take_store_over();
      answer(from, Kind::Leaving);
    });
  });
}

void DynamicGroup::on_peer_lost(Rank peer) {
  for (const FuturePtr& future : take_questions(peer, std::nullopt)) {
    future->set_value({});
  }
  if (const std::scoped_lock lock(mutex_); !std::exchange(watches_store_, true)) {
    agent_.timers().schedule(Clock::now(), [this] { watch_store(); });
  } else {
    agent_.pool().submit([this] { take_store_over(); });
  }
}

// A worker that is lost can hold on to the store's port for any time, if it is only frozen.
void DynamicGroup::watch_store() {
  if (const std::unique_lock lock(store_mutex_, std::try_to_lock); lock && has_used_store_) {
    if (!directory_->may_take_over()) {
      return;
    }
    if (directory_->is_vacant()) {
      agent_.pool().submit([this] { take_store_over(); });
    }
  }
  agent_.timers().schedule(Clock::now() + kStoreWatchInterval, [this] { watch_store(); });
}

void DynamicGroup::take_store_over() try {
  std::unique_lock lock(mutex_);
  const std::vector<Listing> later = later_members_;
  lock.unlock();
  const std::scoped_lock store_lock(store_mutex_);
  if (has_used_store_ && !agent_.stopped()) {
    directory_->take_over(later);
  }
} catch (const std::exception& error) {
  log_warning(agent_.members().self().name,
              std::string("cannot take the store over: ") + error.what());
}

void DynamicGroup::on_stop() {
  std::unique_lock lock(mutex_);
  const auto questions = std::exchange(questions_, {});
  lock.unlock();
  for (const auto& [key, future] : questions) {
    future->set_value({});
  }
  const std::scoped_lock store_lock(store_mutex_);
  directory_->close();
}

}  // namespace tensorcall::detail
