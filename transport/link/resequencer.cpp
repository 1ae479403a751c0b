#include <tensorcall/transport/link/resequencer.h>

namespace tensorcall::detail {

void Resequencer::on_link_message(Message message) {
  if (const auto held = held_by_lane_.find(message.header.lane); held != held_by_lane_.end()) {
    held->second.emplace_back(std::move(message));
  } else {
    deliver_(std::move(message));
  }
}

void Resequencer::on_placeholder(uint64_t lane, uint64_t placeholder) {
  held_by_lane_[lane].emplace_back(placeholder);
  drain(lane);
}

void Resequencer::on_bulk_message(uint64_t placeholder, Message message) {
  const uint64_t lane = message.header.lane;
  bulk_by_placeholder_.emplace(placeholder, std::move(message));
  drain(lane);
}

void Resequencer::drain(uint64_t lane) {
  const auto found = held_by_lane_.find(lane);
  if (found == held_by_lane_.end()) {
    return;
  }
  for (auto& held = found->second; !held.empty(); held.pop_front()) {
    if (auto* message = std::get_if<Message>(&held.front())) {
      deliver_(std::move(*message));
    } else if (auto bulk = bulk_by_placeholder_.extract(std::get<uint64_t>(held.front()))) {
      deliver_(std::move(bulk.mapped()));
    } else {
      return;
    }
  }
  held_by_lane_.erase(found);
}

}  // namespace tensorcall::detail
