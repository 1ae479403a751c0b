#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/contexts.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// What every call and reply of an open context carries.
struct ContextSection {
  uint64_t context = 0;
  /// Where the message's tensors that require gradients start on the sender's tape, if they are on
  /// it.
  std::optional<uint64_t> first_send = {};
};

struct ReceivedSends final : Attachment {
  static constexpr ServiceId kService = ServiceId::Autograd;

  bool adopt_gradient(at::Tensor& tensor, c10::Device source) override {
    next.device = source;
    Tape::adopt(tape.lock(), tensor, next);
    ++next.index;
    return true;
  }

  /// Weak, so that a reply that nobody reads does not keep a closed context's graph.
  std::weak_ptr<Tape> tape;
  Send next;
};

}  // namespace

Contexts::Contexts(Runtime& runtime, const Membership& members, Messenger& messenger,
                   Notices& notices, Monitor& monitor)
    : runtime_(runtime),
      members_(members),
      messenger_(messenger),
      notices_(notices),
      host_{runtime,
            members,
            messenger,
            monitor,
            [this](uint64_t context, Roots roots, bool retain_graph) {
              run_pass(context, std::move(roots), retain_graph, runtime_.rpc_timeout());
            },
            std::bind_front(&Contexts::forget, this)},
      tracker_(members.own_rank()) {}

template <class Change>
void Contexts::update(Change change) {
  std::vector<decltype(contexts_)::node_type> closed;
  std::unique_lock lock(mutex_);
  change();
  const ContextTracker::Effects effects = tracker_.take_effects();
  for (const uint64_t context : effects.closed) {
    if (auto entry = contexts_.extract(context)) {
      closed.push_back(std::move(entry));
    }
  }
  lock.unlock();

  for (const auto& [to, notice] : effects.notices) {
    notices_.post(to, ServiceId::Autograd, pack(notice), Notices::Urgency::Soon);
  }
  for (const auto& entry : closed) {
    for (const auto& [id, runner] : entry.mapped().passes) {
      runner->post_failure(closure_of(entry.key()));
    }
  }
  if (!closed.empty()) {
    // A graph can hold a user's hooks, and so their destructors.
    runtime_.run_user_code([closed = std::move(closed)] {});
  }
}

uint64_t Contexts::open() {
  const std::scoped_lock lock(mutex_);
  runtime_.check_running();
  const uint64_t context = tracker_.open();
  contexts_.try_emplace(context);
  return context;
}

void Contexts::close(uint64_t context) {
  update([&] { tracker_.close(context); });
}

std::shared_ptr<Tape> Contexts::find(uint64_t context) const {
  const std::scoped_lock lock(mutex_);
  const auto found = contexts_.find(context);
  return found == contexts_.end() ? nullptr : found->second.tape;
}

std::shared_ptr<Tape> Contexts::tape_of(uint64_t context) const {
  const std::scoped_lock lock(mutex_);
  check_open(context);
  return contexts_.at(context).tape;
}

void Contexts::run_pass(uint64_t context, Roots roots, bool retain_graph, Duration timeout) {
  deadline_after(timeout);  // A bad one must not leave a pass behind.
  ++passes_led_;
  const auto count_down = c10::make_scope_exit([this] { --passes_led_; });
  std::unique_lock lock(mutex_);
  check_open(context);
  OpenContext& entry = contexts_.at(context);
  const PassAddress address{context, make_group_id(members_.own_rank(), ++passes_started_)};
  const auto runner = std::make_shared<PassRunner>(host_, address, entry.tape);
  entry.passes.emplace(address.pass, runner);
  entry.tape->note_backward();
  lock.unlock();
  runner->lead(std::move(roots), retain_graph, timeout);
}

void Contexts::forget(const PassAddress& address) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = contexts_.find(address.context); found != contexts_.end()) {
    found->second.passes.erase(address.pass);
  }
}

void Contexts::on_message(Inbound message) {
  const auto address = message.in.read<PassAddress>();
  messenger_.check_member(creator_of(address.context));
  messenger_.check_member(creator_of(address.pass));
  const Rank initiator = creator_of(address.pass);
  std::unique_lock lock(mutex_);
  const auto found = contexts_.find(address.context);
  if (found == contexts_.end()) {
    lock.unlock();
    // The initiator never answers, or two workers would tell each other for ever.
    if (initiator != members_.own_rank()) {
      send_pass_messages(messenger_, address, initiator, {closure_of(address.context)});
    }
    return;
  }
  auto& [tape, passes] = found->second;
  if (!passes.contains(address.pass)) {
    if (initiator == members_.own_rank()) {
      return;
    }
    passes.emplace(address.pass, std::make_shared<PassRunner>(host_, address, tape));
  }
  const auto runner = passes.at(address.pass);
  lock.unlock();
  runner->post(std::move(message));
}

void Contexts::on_notice(Rank from, Reader& in) {
  const auto notice = unpack<ContextTracker::Notice>(in);
  update([&] { tracker_.receive(from, notice); });
}

Bytes Contexts::attach(Writer& out, Rank to, const CallScope& scope) {
  if (scope.context == 0) {
    return {};
  }
  std::unique_lock lock(mutex_);
  const auto found = contexts_.find(scope.context);
  if (found == contexts_.end()) {
    lock.unlock();
    // An opener that is lost only to this worker still has the context open, and its backward pass
    // would stop short at tensors that were not recorded.
    if (const Rank opener = creator_of(scope.context);
        members_.is_lost(opener) && !out.gradient_tensors().empty()) {
      throw PeerLostError("the autograd context is closed on " + runtime_.name() + ", because " +
                              members_.describe_loss(opener),
                          members_.name(opener));
    }
    return {};  // Work that has outlived its context goes on without it.
  }
  tracker_.note_sent(scope.context, to);
  const std::shared_ptr<Tape> tape = found->second.tape;
  lock.unlock();
  ContextSection section{scope.context};
  if (!out.gradient_tensors().empty()) {
    section.first_send = tape->record(out.gradient_tensors());
  }
  return pack(section);
}

void Contexts::detach(Reader& section, Inbound& message) {
  const auto content = unpack<ContextSection>(section);
  messenger_.check_member(creator_of(content.context));
  std::weak_ptr<Tape> tape;
  update([&] {
    if (tracker_.note_received(content.context, message.from)) {
      tape = contexts_[content.context].tape;
    }
  });
  if (content.first_send) {
    auto& sends = message.in.attachments().find_or_add<ReceivedSends>();
    sends.tape = std::move(tape);
    sends.next = {message.from, *content.first_send};
  }
}

void Contexts::on_peer_lost(Rank peer) {
  update([&] { tracker_.lose(peer); });
  for (const auto& runner : all_passes()) {
    runner->post_loss_of_a_peer();
  }
}

void Contexts::on_stop() {
  for (const auto& runner : all_passes()) {
    runner->post_failure(
        {members_.own_rank(), {ErrorKind::Cancelled, "it stopped during the pass"}});
  }
}

void Contexts::release() {
  std::unique_lock lock(mutex_);
  const auto released = std::exchange(contexts_, {});
  lock.unlock();
}

void Contexts::add_stats(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.autograd_contexts = contexts_.size();
}

void Contexts::check_open(uint64_t context) const {
  runtime_.check_running();
  if (!contexts_.contains(context)) {
    const std::string& self = runtime_.name();
    throw UsageError("autograd context " + std::to_string(context) + " is not open on " + self +
                         ": it has closed, or no call made in it has come here",
                     self);
  }
}

std::vector<std::shared_ptr<PassRunner>> Contexts::all_passes() const {
  std::vector<std::shared_ptr<PassRunner>> runners;
  const std::scoped_lock lock(mutex_);
  for (const auto& [context, entry] : contexts_) {
    for (const auto& [id, runner] : entry.passes) {
      runners.push_back(runner);
    }
  }
  return runners;
}

PassFailure Contexts::closure_of(uint64_t context) const {
  if (const Rank opener = creator_of(context); members_.is_lost(opener)) {
    return {opener, members_.failure_from_loss(opener)};
  }
  return {members_.own_rank(),
          {ErrorKind::Cancelled, "its autograd context closed during the pass"}};
}

}  // namespace tensorcall::detail
