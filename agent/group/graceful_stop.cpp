#include <thread>

#include <tensorcall/agent/group/graceful_stop.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

void GracefulStop::run(Deadline deadline) {
  deadline_ = deadline;
  if (group_ != nullptr) {
    leave();
    return;
  }
  const auto verdict = [this] {
    const Lock lock(mutex_);
    return verdict_;
  };
  auto lost = verdict();
  for (Rank leader = 0; !lost; ++leader, lost = verdict()) {
    if (leader == members_.own_rank()) {
      lead();
    } else {
      follow(leader);
    }
  }
  if (!lost->empty()) {
    std::string text = "the group did not stop cleanly";
    for (const LostWorker& worker : *lost) {
      text += "; " + worker.description;
    }
    throw PeerLostError(text, members_.name(lost->front().rank));
  }
}

bool GracefulStop::is_over() {
  const Lock lock(mutex_);
  return verdict_.has_value();
}

void GracefulStop::leave() {
  // These come first, because they may call back.
  wait_for(*when_all_end(client_.pending_calls(std::nullopt)), "its own calls to finish");
  for (const auto& [member, answer] : group_->announce_leaving()) {
    wait_for(*answer, "the calls of " + members_.name(member) + " to finish");
  }
  wait_until_idle();
}

void GracefulStop::wait_for(FutureState& future, const std::string& awaited) const {
  if (!future.wait_until(deadline_) || runtime_.stopped()) {
    check_time(awaited);
  }
}

void GracefulStop::lead() {
  for (Epochs previous = run_wave();;) {
    Epochs latest = run_wave();
    if (latest == previous) {
      break;
    }
    previous = std::move(latest);
  }
  std::vector<LostWorker> lost;
  for (const Rank rank : members_.visible()) {
    if (members_.is_lost(rank)) {
      lost.push_back({rank, members_.describe_loss(rank)});
    }
  }
  // Closing before all have heard would look to them like the leader's death.
  ask_all(Kind::Done, pack(lost));
  const Lock lock(mutex_);
  verdict_ = std::move(lost);
}

GracefulStop::Epochs GracefulStop::run_wave() {
  Epochs epochs = ask_all(Kind::Probe, {});
  epochs[members_.own_rank()] = wait_until_idle();
  return epochs;
}

GracefulStop::Epochs GracefulStop::ask_all(Kind question, const Bytes& body) {
  std::vector<Rank> awaited = members_.visible();
  std::erase(awaited, members_.own_rank());
  for (const Rank rank : awaited) {
    send(rank, question, body);
  }
  const auto is_settled = [this](Rank rank) {
    return answers_.contains(rank) || members_.is_lost(rank);
  };
  Lock lock(mutex_);
  // Each answer wakes this, so it must not go through all members every time.
  for (const Rank rank : awaited) {
    while (!is_settled(rank)) {
      if (runtime_.stopped() || Clock::now() >= deadline_) {
        std::vector<std::string> silent;
        for (const Rank other : awaited) {
          if (!is_settled(other)) {
            silent.push_back(members_.name(other));
          }
        }
        check_time(join(silent) + " to finish and ask to stop");
      }
      sleep_on(changed_, lock, deadline_);
    }
  }
  return std::exchange(answers_, {});
}

/// Returns when there is a verdict or the leader is lost.
void GracefulStop::follow(Rank leader) {
  send(leader, Kind::Hello);  // Only a connection would show the leader's death.
  Lock lock(mutex_);
  while (!verdict_ && !members_.is_lost(leader)) {
    if (probed_by_.erase(leader) != 0) {
      lock.unlock();
      send(leader, Kind::Report, pack(wait_until_idle()));
      lock.lock();
    } else {
      check_time(members_.name(leader) + " to find every worker finished");
      sleep_on(changed_, lock, deadline_);
    }
  }
  // The leader closes once all have heard. To close sooner would look like a death to the rest.
  const Deadline enough = std::min(deadline_, Clock::now() + std::chrono::seconds(1));
  while (!members_.is_lost(leader) && !runtime_.stopped() && Clock::now() < enough) {
    sleep_on(changed_, lock, enough);
  }
}

uint64_t GracefulStop::wait_until_idle() {
  // Polling here spares every call the cost of announcing its end.
  using namespace std::chrono_literals;
  for (Duration pause = 100us;; pause = std::min<Duration>(2 * pause, 20ms)) {
    if (const auto epoch = idle_epoch_()) {
      return *epoch;
    }
    check_time("its own calls and handlers to finish");
    std::this_thread::sleep_for(pause);
  }
}

void GracefulStop::on_message(Inbound message) {
  const auto kind = static_cast<Kind>(message.in.header().kind);
  const Lock lock(mutex_);
  switch (kind) {
    case Kind::Hello:
      break;
    case Kind::Probe:
      probed_by_.insert(message.from);
      break;
    case Kind::Report:
      answers_[message.from] = unpack<uint64_t>(message.in);
      break;
    case Kind::Done:
      verdict_ = unpack<std::vector<LostWorker>>(message.in);
      send(message.from, Kind::Goodbye);
      break;
    case Kind::Goodbye:
      answers_[message.from] = 0;
      break;
  }
  changed_.notify_all();
}

void GracefulStop::send(Rank to, Kind kind, Bytes body) {
  messenger_.send(to, {make_header(ServiceId::Stop, kind), std::move(body)});
}

void GracefulStop::check_time(const std::string& awaited) const {
  const std::string& self = runtime_.name();
  if (runtime_.stopped()) {
    throw CancelledError(self + " was stopped while its shutdown waited for " + awaited, self);
  }
  if (Clock::now() >= deadline_) {
    throw TimeoutError("the shutdown of " + self + " timed out waiting for " + awaited, self);
  }
}

void GracefulStop::wake() {
  const Lock lock(mutex_);
  changed_.notify_all();
}

}  // namespace tensorcall::detail
