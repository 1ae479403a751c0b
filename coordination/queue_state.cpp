#include <tensorcall/coordination/queue_state.h>

namespace tensorcall::detail {
namespace {

constexpr uint64_t kLastTicket = std::numeric_limits<uint64_t>::max();

template <auto... Methods>
void add_queue_methods(Registry& registry) {
  (registry.insert(QueueState::method<Methods>(), Handler::Kind::Method, &typeid(QueueState),
                   [](void* object, Reader& in) {
                     using Signature = SignatureFor<Methods>;
                     return run_handler<typename Signature::Returned>(
                         std::bind_front(Methods, static_cast<QueueState*>(object)), in,
                         typename Signature::Parameters{});
                   }),
   ...);
}

}  // namespace

void QueueState::Line::add(Waiter waiter) {
  numbers_.emplace(waiter.ticket, added_);
  waiters_.emplace(added_++, std::move(waiter));
}

QueueState::Waiter QueueState::Line::take_first() {
  Waiter first = std::move(waiters_.extract(waiters_.begin()).mapped());
  numbers_.erase(first.ticket);
  return first;
}

std::vector<QueueState::Waiter> QueueState::Line::take(const Ticket& first, const Ticket& last) {
  std::vector<Waiter> taken;
  for (auto entry = numbers_.lower_bound(first); entry != numbers_.end() && entry->first <= last;
       entry = numbers_.erase(entry)) {
    taken.push_back(std::move(waiters_.extract(entry->second).mapped()));
  }
  return taken;
}

void QueueState::add_to(Registry& registry) {
  add_queue_methods<&QueueState::push, &QueueState::pop, &QueueState::settle, &QueueState::put_back,
                    &QueueState::size, &QueueState::close>(registry);
}

Value QueueState::make(Runtime& agent, size_t capacity) {
  const auto queue = std::make_shared<QueueState>(agent, capacity);
  const std::scoped_lock lock(queue->mutex_);
  queue->number_ = agent.coordinator().add(queue);
  return {queue, &value_type<QueueState>()};
}

QueueState::QueueState(Runtime& agent, size_t capacity)
    : agent_(agent.shared_from_this()), capacity_(capacity) {}

QueueState::~QueueState() {
  agent_->coordinator().remove(number_);
}

void QueueState::update(c10::function_ref<void(Effects&)> change) {
  Effects effects;
  {
    const std::scoped_lock lock(mutex_);
    change(effects);
    serve_waiters(effects);
  }
  for (auto& [reply, value] : effects.replies) {
    reply->set_value(std::move(value));
  }
}

void QueueState::serve_waiters(Effects& effects) {
  while (pushes_.size() > 0 && (is_closed_ || items_.size() + loans_.size() < capacity_)) {
    Waiter push = pushes_.take_first();
    if (is_closed_) {
      effects.dropped.push_back(std::move(push.item));
    } else {
      items_.emplace_hint(items_.end(), next_place_++, std::move(push.item));
    }
    effects.replies.emplace_back(std::move(push.reply),
                                 make_value<Pushed>(is_closed_ ? Pushed::Closed : Pushed::Stored));
  }
  // A closed queue is not empty while an item may still come back.
  while (pops_.size() > 0 &&
         (!items_.empty() || is_closed_for_good_ || (is_closed_ && loans_.empty()))) {
    Waiter pop = pops_.take_first();
    Batch batch;
    if (!items_.empty()) {
      auto oldest = items_.extract(items_.begin());
      batch.items.push_back(oldest.mapped());
      loans_.try_emplace(pop.ticket, oldest.key(), std::move(oldest.mapped()));
    }
    effects.replies.emplace_back(std::move(pop.reply), make_value<Batch>(std::move(batch)));
  }
}

void QueueState::end_tickets(const Ticket& first, const Ticket& last, bool are_taken,
                             Effects& effects) {
  for (Waiter& push : pushes_.take(first, last)) {
    effects.dropped.push_back(std::move(push.item));
    effects.replies.emplace_back(std::move(push.reply), make_value<Pushed>(Pushed::Withdrawn));
  }
  for (Waiter& pop : pops_.take(first, last)) {
    effects.replies.emplace_back(std::move(pop.reply), make_value<Batch>());
  }
  for (auto loan = loans_.lower_bound(first); loan != loans_.end() && loan->first <= last;
       loan = loans_.erase(loan)) {
    if (auto& [place, item] = loan->second; are_taken) {
      effects.dropped.push_back(std::move(item));
    } else {
      items_.emplace(place, std::move(item));
    }
  }
}

FuturePtr QueueState::wait_in(Line& line, uint64_t ticket, Bundle item) {
  const Rank caller = current_scope().caller;
  auto reply = std::make_shared<FutureState>();
  update([&](Effects& /*effects*/) {
    // Both flags are set before the lines are swept, so a waiter is either refused here or swept.
    if (agent_->stopped() || agent_->coordinator().members().is_lost(caller)) {
      throw CancelledError("the queue's owner has stopped, or has lost the caller");
    }
    line.add({{caller, ticket}, reply, std::move(item)});
  });
  return reply;
}

Future<QueueState::Pushed> QueueState::push(uint64_t ticket, Item item) {
  return Future<Pushed>(wait_in(pushes_, ticket, std::move(item.bundle)));
}

Future<Batch> QueueState::pop(uint64_t ticket) {
  return Future<Batch>(wait_in(pops_, ticket, {}));
}

void QueueState::settle(uint64_t ticket, bool is_taken) {
  const Ticket whose{current_scope().caller, ticket};
  update([&](Effects& effects) { end_tickets(whose, whose, is_taken, effects); });
}

void QueueState::put_back(Item item) {
  update([&](Effects& /*effects*/) {
    items_.emplace(next_place_for_returns_++, std::move(item.bundle));
  });
}

uint64_t QueueState::size() const {
  const std::scoped_lock lock(mutex_);
  return items_.size();
}

void QueueState::close() {
  update([&](Effects& /*effects*/) { is_closed_ = true; });
}

void QueueState::on_leaving() {
  update([&](Effects& /*effects*/) { is_closed_ = is_closed_for_good_ = true; });
}

void QueueState::set_name(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  name_ = name;
}

void QueueState::on_peer_lost(Rank peer) {
  update([&](Effects& effects) {
    end_tickets({peer, 0}, {peer, kLastTicket}, /*are_taken=*/true, effects);
  });
}

void QueueState::on_stop() {
  update([&](Effects& effects) {
    end_tickets({0, 0}, {kMaxRanks, kLastTicket}, /*are_taken=*/true, effects);
  });
}

void QueueState::add_stats(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.queues.push_back({name_.empty() ? "#" + std::to_string(number_) : name_, capacity_,
                          items_.size(), pushes_.size(), pops_.size(), is_closed_});
}

}  // namespace tensorcall::detail
