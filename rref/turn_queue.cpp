#include <utility>

#include <tensorcall/rref/turn_queue.h>

namespace tensorcall::detail {

std::vector<TurnQueue::Cause> TurnQueue::causes_of(const TurnRequest& request, Place place) {
  std::vector<Cause> causes;
  // In a continuation's chain, the tokens from its method's first turn on are that method's own.
  for (const uint64_t token : request.chain) {
    if (token == request.first_turn) {
      break;
    }
    causes.emplace_back(token, false, place);
  }
  if (request.first_turn != 0) {
    causes.emplace_back(request.first_turn, true, place);
  }
  return causes;
}

TurnQueue::Place TurnQueue::add(TurnRequest request) {
  const Place place = request.returns ? --first_place_ : ++last_place_;
  lines_[request.line].insert(place);
  for (const Cause& cause : causes_of(request, place)) {
    causes_.insert(cause);
  }
  requests_.emplace_hint(requests_.end(), place, std::move(request));
  return place;
}

const TurnRequest* TurnQueue::find(Place place) const {
  const auto found = requests_.find(place);
  return found == requests_.end() ? nullptr : &found->second;
}

TurnRequest TurnQueue::take(Place place) {
  TurnRequest request = std::move(requests_.extract(place).mapped());
  const auto line = lines_.find(request.line);
  line->second.erase(place);
  if (line->second.empty()) {
    lines_.erase(line);
  }
  for (const Cause& cause : causes_of(request, place)) {
    causes_.erase(cause);
  }
  return request;
}

std::optional<TurnQueue::Place> TurnQueue::first_of(const Cause& from) const {
  const auto found = causes_.lower_bound(from);
  if (found == causes_.end() || *found >= Cause(std::get<0>(from), std::get<1>(from), UINT64_MAX)) {
    return std::nullopt;
  }
  return std::get<2>(*found);
}

std::optional<TurnQueue::Place> TurnQueue::first_continuation() const {
  const auto line = lines_.find(TurnRequest::kContinuations);
  return line == lines_.end() ? std::nullopt : std::optional(*line->second.begin());
}

std::optional<TurnQueue::Place> TurnQueue::next_in_rotation(
    c10::function_ref<bool(const TurnRequest&)> may_start) {
  auto line = lines_.upper_bound(last_line_);
  for (size_t left = lines_.size(); left > 0; --left, ++line) {
    line = line == lines_.end() ? lines_.begin() : line;
    if (const Place head = *line->second.begin(); may_start(requests_.at(head))) {
      last_line_ = line->first;
      return head;
    }
  }
  return std::nullopt;
}

}  // namespace tensorcall::detail
