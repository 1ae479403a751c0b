#include <tensorcall/coordination/coordinator.h>

namespace tensorcall::detail {

uint64_t Coordinator::add(const std::shared_ptr<Part>& part) {
  const std::scoped_lock lock(mutex_);
  parts_.emplace(++added_, part);
  return added_;
}

void Coordinator::remove(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  parts_.erase(number);
}

std::vector<std::shared_ptr<Coordinator::Part>> Coordinator::parts() const {
  std::vector<std::shared_ptr<Part>> live;
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, weak] : parts_) {
    if (auto part = weak.lock()) {
      live.push_back(std::move(part));
    }
  }
  return live;
}

void Coordinator::on_leaving() const {
  for (const auto& part : parts()) {
    part->on_leaving();
  }
}

void Coordinator::on_peer_lost(Rank peer) {
  for (const auto& part : parts()) {
    part->on_peer_lost(peer);
  }
}

void Coordinator::on_stop() {
  for (const auto& part : parts()) {
    part->on_stop();
  }
}

void Coordinator::add_stats(Stats& stats) const {
  for (const auto& part : parts()) {
    part->add_stats(stats);
  }
}

}  // namespace tensorcall::detail
