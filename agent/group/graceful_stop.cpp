#include <thread>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/group/dynamic_group.h>
#include <tensorcall/agent/group/graceful_stop.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

void GracefulStop::run(Deadline deadline) {
  deadline_ = deadline;
  if (agent_.members().dynamic()) {
    leave();
    return;
  }
  const auto verdict = [this] {
    const Lock lock(mutex_);
    return verdict_;
  };
  auto lost_workers = verdict();
  for (Rank leader = 0; !lost_workers; ++leader, lost_workers = verdict()) {
    if (leader == agent_.rank()) {
      lead();
    } else {
      follow(leader);
    }
  }
  if (!lost_workers->empty()) {
    std::string text = "the group did not stop cleanly";
    for (const LostWorker& worker : *lost_workers) {
      text += "; " + worker.description;
    }
    throw PeerLostError(text, agent_.members().name(lost_workers->front().rank));
  }
}

bool GracefulStop::is_over() {
  const Lock lock(mutex_);
  return verdict_.has_value();
}

void GracefulStop::leave() {
  // These come first, because they may call back.
  wait_for(*when_all_end(agent_.service<Caller>().pending_calls(std::nullopt)),
           "its own calls to finish");
  for (const auto& [member, answer] : agent_.service<DynamicGroup>().announce_leaving()) {
    wait_for(*answer, "the calls of " + agent_.members().name(member) + " to finish");
  }
  wait_until_idle();
}

void GracefulStop::wait_for(FutureState& future, const std::string& awaited) const {
  if (!future.wait_until(deadline_) || agent_.stopped()) {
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
  std::vector<LostWorker> lost_workers;
  const Membership& members = agent_.members();
  for (const Rank rank : members.visible()) {
    if (members.is_lost(rank)) {
      lost_workers.push_back({rank, members.describe_loss(rank)});
    }
  }
  // Closing before all have heard would look to them like the leader's death.
  ask_all(Kind::Done, pack(lost_workers));
  const Lock lock(mutex_);
  verdict_ = std::move(lost_workers);
}

GracefulStop::Epochs GracefulStop::run_wave() {
  Epochs epochs = ask_all(Kind::Probe, {});
  epochs[agent_.rank()] = wait_until_idle();
  return epochs;
}

GracefulStop::Epochs GracefulStop::ask_all(Kind question, const Bytes& body) {
  const Membership& members = agent_.members();
  for (const Rank rank : members.visible()) {
    if (rank != agent_.rank()) {
      send(rank, question, body);
    }
  }
  Lock lock(mutex_);
  while (true) {
    std::vector<std::string> silent;
    for (const Rank rank : members.visible()) {
      if (rank != agent_.rank() && !answers_.contains(rank) && !members.is_lost(rank)) {
        silent.push_back(members.name(rank));
      }
    }
    if (silent.empty()) {
      return std::exchange(answers_, {});
    }
    check_time(join(silent) + " to finish and ask to stop");
    sleep_on(changed_, lock, deadline_);
  }
}

/// Returns when there is a verdict or the leader is lost.
void GracefulStop::follow(Rank leader) {
  send(leader, Kind::Hello);  // Only a connection would show the leader's death.
  Lock lock(mutex_);
  while (!verdict_ && !agent_.members().is_lost(leader)) {
    if (probed_by_.erase(leader) != 0) {
      lock.unlock();
      send(leader, Kind::Report, pack(wait_until_idle()));
      lock.lock();
    } else {
      check_time(agent_.members().name(leader) + " to find every worker finished");
      sleep_on(changed_, lock, deadline_);
    }
  }
  // The leader closes once all have heard. To close sooner would look like a death to the rest.
  const Deadline enough = std::min(deadline_, Clock::now() + std::chrono::seconds(1));
  while (!agent_.members().is_lost(leader) && !agent_.stopped() && Clock::now() < enough) {
    sleep_on(changed_, lock, enough);
  }
}

uint64_t GracefulStop::wait_until_idle() {
  // Polling here spares every call the cost of announcing its end.
  using namespace std::chrono_literals;
  for (Duration pause = 100us;; pause = std::min<Duration>(2 * pause, 20ms)) {
    if (const auto epoch = agent_.idle_epoch()) {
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
  agent_.send(to, {make_header(kService, kind), std::move(body)});
}

void GracefulStop::check_time(const std::string& awaited) const {
  const std::string& self = agent_.members().self().name;
  if (agent_.stopped()) {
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
