#include <algorithm>
#include <map>

#include <tensorcall/autograd/pass.h>
#include <tensorcall/autograd/running_pass.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/sparse_parts.h>

namespace tensorcall::detail {
namespace {

Failure explained(Failure failure) {
  if (failure.message.find("modified by an inplace operation") != std::string::npos) {
    failure.message +=
        " If several trainers share this model, the likely cause is a race: another's optimizer "
        "step changed a weight between this forward pass and its backward pass. A StepLock "
        "prevents that.";
  }
  return failure;
}

uint64_t bytes_of_gradient(const at::Tensor& gradient) {
  if (!gradient.defined()) {
    return 0;
  }
  if (gradient.layout() == at::kStrided) {
    return gradient.nbytes();
  }
  uint64_t bytes = 0;
  for (const at::Tensor& part : parts_of_sparse(gradient)) {
    bytes += part.nbytes();
  }
  return bytes;
}

}  // namespace

Pass::Pass(std::shared_ptr<Tape> tape, Rank self, Rank initiator, NestedPass run_nested,
           uint64_t window_bytes)
    : tape_(std::move(tape)),
      self_(self),
      initiator_(initiator),
      run_nested_(std::move(run_nested)),
      peers_{initiator},
      window_bytes_(window_bytes) {}

void Pass::start(Roots roots, bool retain_graph) try {
  unfinished_.insert(self_);
  for (const MarkId& mark : send_marks(countdown(retain_graph).mark_roots(std::move(roots)))) {
    account_for(mark);
  }
  end_marking_if_all_reported();
} catch (...) {
  fail({self_, Failure::raised(std::current_exception())});
}

void Pass::receive(Rank from, Message message) try {
  // Even after a failure, a report can name workers that have to be told of it.
  if (!over() || std::holds_alternative<Marked>(message)) {
    std::visit([&](auto& content) { handle(from, std::move(content)); }, message);
  }
} catch (...) {
  fail({self_, Failure::raised(std::current_exception())});
}

void Pass::handle(Rank from, const Mark& mark) {
  if (phase_ != Phase::Marking) {
    Reader::fail("a mark came after the last one");
  }
  add_peer(from);
  auto caused = send_marks(countdown(mark.retain_graph).mark_sends(mark.sends));
  for (const uint64_t send : mark.sends) {
    if (auto early = early_gradients_.extract(send)) {
      handle(early.mapped().first, std::move(early.mapped().second));
    }
  }
  const bool is_last = countdown_->are_all_sends_marked();
  Marked report{{from, self_, mark.serial}, std::move(caused), is_last};
  if (is_initiator()) {
    return handle(self_, report);  // Its marking lasts until it has read everybody's reports.
  }
  outbox_.push_back({initiator_, std::move(report)});
  if (is_last) {
    end_marking();
  }
}

void Pass::handle(Rank /*from*/, const Marked& report) {
  if (!is_initiator()) {
    Reader::fail("a report went to a worker that did not start the pass");
  }
  if (report.is_last) {
    fully_marked_.insert(report.mark.to);
  }
  account_for(report.mark);
  for (const MarkId& mark : report.caused) {
    account_for(mark);
  }
  end_marking_if_all_reported();
}

void Pass::handle(Rank from, MarkingOver /*over*/) {
  if (from != initiator_ || !countdown_) {
    Reader::fail("it ends a marking that never began");
  }
  end_marking();
}

void Pass::handle(Rank from, Gradient gradient) {
  if (const uint64_t send = gradient.send; !countdown_ || !countdown_->awaits(send)) {
    if (phase_ != Phase::Marking ||
        !early_gradients_.try_emplace(send, from, std::move(gradient)).second) {
      Reader::fail("it is a gradient that nothing waits for");
    }
    return;
  }
  countdown_->deliver(gradient.send, std::move(gradient.value));
  queued_charges_.emplace_back(from, gradient.charge);
  send_due_credits();
}

void Pass::handle(Rank from, Credit credit) {
  const auto owed = uncredited_.find(from);
  if (owed == uncredited_.end() || credit.bytes > owed->second) {
    Reader::fail("it credits gradients that were never sent");
  }
  owed->second -= credit.bytes;
  if (owed->second == 0) {
    uncredited_.erase(owed);
  }
}

bool Pass::is_held() const {
  return std::ranges::any_of(uncredited_,
                             [this](const auto& owed) { return owed.second >= window_bytes_; });
}

uint64_t Pass::charge_for(Rank to, const at::Tensor& gradient) {
  uint64_t& uncharged = uncharged_[to];
  uncharged += to == self_ ? 0 : bytes_of_gradient(gradient);
  if (uncharged <= window_bytes_ / 4) {
    return 0;
  }
  uncredited_[to] += uncharged;
  return std::exchange(uncharged, 0);
}

void Pass::send_due_credits() {
  const auto credit = [this](Rank to, uint64_t& charge) {
    if (charge != 0) {
      outbox_.push_back({to, Credit{std::exchange(charge, 0)}});
    }
  };
  for (; queued_charges_.size() > countdown_->queued_deliveries(); queued_charges_.pop_front()) {
    credit(queued_charges_.front().first, queued_charges_.front().second);
  }
  // Workers could hold each other in a circle. Every circle has a step up in rank, so a worker that
  // is held keeps no lower rank waiting.
  if (is_held()) {
    for (auto& [sender, charge] : queued_charges_) {
      if (sender < self_) {
        credit(sender, charge);
      }
    }
  }
}

void Pass::handle(Rank from, Finished /*finished*/) {
  if (!is_initiator()) {
    Reader::fail("a report went to a worker that did not start the pass");
  }
  add_peer(from);  // It may have overtaken all word of that worker's marks.
  if (unfinished_.erase(from) != 0 && unfinished_.empty()) {
    end(Phase::Succeeded);
  }
}

void Pass::handle(Rank /*from*/, Failed failed) {
  if (is_initiator()) {
    fail(std::move(failed));
  } else {
    failure_ = std::move(failed);
    end(Phase::Failed);
  }
}

void Pass::fail(PassFailure failure) {
  if (over()) {
    return;
  }
  for (const Rank to : is_initiator() ? peers_ : std::set{initiator_}) {
    if (to != self_) {
      outbox_.push_back({to, failure});
    }
  }
  failure_ = std::move(failure);
  end(Phase::Failed);
}

void Pass::fail_to_send(Failure failure) {
  if (succeeded()) {
    phase_ = Phase::Running;
  }
  failure.message = "cannot send a gradient: " + failure.message;
  fail({self_, std::move(failure)});
}

void Pass::step() try {
  std::optional<Countdown::Departure> departure;
  take_step([&] { departure = countdown_->step(); });
  if (departure) {
    const Send& send = departure->send;
    const uint64_t charge = charge_for(send.origin, departure->gradient);
    outbox_.push_back(
        {send.origin, Gradient{send.index, std::move(departure->gradient), charge}, send.device});
  }
  send_due_credits();
} catch (...) {
  const std::exception_ptr error = std::current_exception();
  const std::string node = countdown_->failed_node();
  fail({self_, node.empty() ? Failure::raised(error) : explained(Failure::thrown(error)), node});
}

void Pass::at_end(std::function<void()> callback) {
  if (countdown_) {
    countdown_->at_end(std::move(callback));
  }
}

void Pass::report_progress() {
  // A credit that came after the end would start the pass again.
  if (!countdown_ || !countdown_->finished() || !uncredited_.empty()) {
    return;
  }
  countdown_.reset();
  if (is_initiator()) {
    handle(self_, Finished{});
  } else {
    outbox_.push_back({initiator_, Finished{}});
    end(Phase::Succeeded);
  }
}

std::set<Rank> Pass::awaited() const {
  if (phase_ != Phase::Marking) {
    return unfinished_;
  }
  // A report that overtook its cause is listed too, which is near enough for an error's text.
  std::set<Rank> ranks;
  for (const MarkId& mark : heard_of_once_) {
    ranks.insert(mark.to);
  }
  return ranks;
}

Countdown& Pass::countdown(bool retain_graph) {
  if (!countdown_) {
    retain_graph_ = retain_graph;
    countdown_.emplace(tape_, retain_graph, run_nested_);
  }
  return *countdown_;
}

std::vector<Pass::MarkId> Pass::send_marks(const std::vector<Send>& sends) {
  std::map<Rank, std::vector<uint64_t>> by_origin;
  for (const Send& send : sends) {
    by_origin[send.origin].push_back(send.index);
  }
  std::vector<MarkId> sent;
  for (auto& [origin, indices] : by_origin) {
    sent.push_back({self_, origin, ++marks_sent_});
    outbox_.push_back({origin, Mark{marks_sent_, retain_graph_, std::move(indices)}});
    add_peer(origin);
  }
  return sent;
}

void Pass::add_peer(Rank peer) {
  if (peers_.insert(peer).second && is_initiator()) {
    unfinished_.insert(peer);
    if (failure_) {
      outbox_.push_back({peer, *failure_});
    }
  }
}

void Pass::account_for(const MarkId& mark) {
  if (heard_of_once_.erase(mark) == 0) {
    heard_of_once_.insert(mark);
  }
  add_peer(mark.to);
}

void Pass::end_marking_if_all_reported() {
  if (phase_ != Phase::Marking || !heard_of_once_.empty()) {
    return;
  }
  for (const Rank peer : peers_) {
    // A worker that is fully marked may have finished, and a message would start its pass again.
    if (peer != self_ && !fully_marked_.contains(peer)) {
      outbox_.push_back({peer, MarkingOver{}});
    }
  }
  end_marking();
}

void Pass::end_marking() {
  if (!early_gradients_.empty()) {
    Reader::fail("it is a gradient that nothing waits for");
  }
  phase_ = Phase::Running;
  countdown_->end_marking();
}

void Pass::end(Phase outcome) {
  phase_ = outcome;
  countdown_.reset();
  early_gradients_.clear();
  tape_.reset();
}

}  // namespace tensorcall::detail
