#include <utility>

#include <tensorcall/rref/turn_queue.h>

namespace tensorcall::detail {

std::vector<EntrantQueue::Cause> EntrantQueue::causes_of(const Entrant& entrant, Place place) {
  std::vector<Cause> causes;
  // In a continuation's chain, the tokens from its method's first turn on are that method's own.
  for (const uint64_t token : entrant.chain) {
    if (token == entrant.first_turn) {
      break;
    }
    causes.emplace_back(token, false, place);
  }
  if (entrant.first_turn != 0) {
    causes.emplace_back(entrant.first_turn, true, place);
  }
  return causes;
}

EntrantQueue::Place EntrantQueue::add(Entrant entrant) {
  const Place place = entrant.returns ? --first_place_ : ++last_place_;
  lines_[entrant.line].insert(place);
  for (const Cause& cause : causes_of(entrant, place)) {
    causes_.insert(cause);
  }
  entrants_.emplace_hint(entrants_.end(), place, std::move(entrant));
  return place;
}

const Entrant* EntrantQueue::find(Place place) const {
  const auto found = entrants_.find(place);
  return found == entrants_.end() ? nullptr : &found->second;
}

Entrant EntrantQueue::take(Place place) {
  Entrant entrant = std::move(entrants_.extract(place).mapped());
  const auto line = lines_.find(entrant.line);
  line->second.erase(place);
  if (line->second.empty()) {
    lines_.erase(line);
  }
  for (const Cause& cause : causes_of(entrant, place)) {
    causes_.erase(cause);
  }
  return entrant;
}

std::optional<EntrantQueue::Place> EntrantQueue::first_of(const Cause& from) const {
  const auto found = causes_.lower_bound(from);
  if (found == causes_.end() || *found >= Cause(std::get<0>(from), std::get<1>(from), UINT64_MAX)) {
    return std::nullopt;
  }
  return std::get<2>(*found);
}

std::optional<EntrantQueue::Place> EntrantQueue::first_continuation() const {
  const auto line = lines_.find(Entrant::kContinuations);
  return line == lines_.end() ? std::nullopt : std::optional(*line->second.begin());
}

std::optional<EntrantQueue::Place> EntrantQueue::next_in_rotation(
    c10::function_ref<bool(const Entrant&)> may_start) {
  auto line = lines_.upper_bound(last_line_);
  for (size_t left = lines_.size(); left > 0; --left, ++line) {
    line = line == lines_.end() ? lines_.begin() : line;
    if (const Place head = *line->second.begin(); may_start(entrants_.at(head))) {
      last_line_ = line->first;
      return head;
    }
  }
  return std::nullopt;
}

}  // namespace tensorcall::detail
