#include <algorithm>

#include <tensorcall/autograd/context_tracker.h>

namespace tensorcall::detail {
namespace {

uint64_t number_of(uint64_t id) {
  return id >> kRankBits;
}

}  // namespace

Rank creator_of(uint64_t id) {
  return static_cast<Rank>(id & ((uint64_t{1} << kRankBits) - 1));
}

uint64_t make_group_id(Rank creator, uint64_t number) {
  return number << kRankBits | static_cast<uint64_t>(creator);
}

ContextTracker::ContextTracker(Rank self) : self_(self) {
  own_.try_emplace(1);
}

uint64_t ContextTracker::open() {
  const uint64_t number = own_.rbegin()->first;
  own_.try_emplace(own_.end(), number + 1);
  return make_group_id(self_, number);
}

void ContextTracker::close(uint64_t context) {
  if (!is_own_and_open(context)) {
    return;
  }
  effects_.closed.push_back(context);
  const auto found = own_.find(number_of(context));
  Own closed = std::move(found->second);
  const auto next = own_.erase(found);

  // The gaps on both sides become one. Merging leaves behind the workers that knew of both, and
  // they are told too, so that they keep one range in place of two.
  std::set<Rank>& told = next->second.told_of_gap;
  if (told.size() < closed.told_of_gap.size()) {
    told.swap(closed.told_of_gap);
  }
  told.merge(closed.told_of_gap);
  closed.members.merge(closed.told_of_gap);
  for (const Rank member : closed.members) {
    tell_of_gap(member, next);
  }
}

void ContextTracker::note_sent(uint64_t context, Rank to) {
  if (to != self_ && is_own_and_open(context)) {
    own_.at(number_of(context)).members.insert(to);
  }
}

bool ContextTracker::note_received(uint64_t context, Rank from) {
  const Rank rank = creator_of(context);
  if (rank == self_) {
    return is_own_and_open(context);
  }
  Opener& opener = openers_[rank];
  const uint64_t number = number_of(context);
  if (const auto after = opener.closed.upper_bound(number);
      after != opener.closed.begin() && number < std::prev(after)->second) {
    return false;
  }
  if (opener.joined.insert(number).second && from != rank) {
    effects_.notices.emplace_back(rank, Joined{context});
  }
  return true;
}

void ContextTracker::receive(Rank from, Notice notice) {
  std::visit([&](auto content) { handle(from, content); }, notice);
}

void ContextTracker::lose(Rank peer) {
  handle(peer, Closed{0, UINT64_MAX});
}

size_t ContextTracker::closed_ranges() const {
  size_t count = 0;
  for (const auto& [rank, opener] : openers_) {
    count += opener.closed.size();
  }
  return count;
}

void ContextTracker::handle(Rank from, Joined joined) {
  if (is_own_and_open(joined.context)) {
    note_sent(joined.context, from);
  } else if (const auto next = own_.upper_bound(number_of(joined.context)); next != own_.end()) {
    tell_of_gap(from, next);
  }
}

void ContextTracker::handle(Rank from, Closed range) {
  if (range.first >= range.end) {
    return;
  }
  auto& [closed, joined] = openers_[from];
  for (auto number = joined.lower_bound(range.first); number != joined.end() && *number < range.end;
       number = joined.erase(number)) {
    effects_.closed.push_back(make_group_id(from, *number));
  }

  auto touched = closed.upper_bound(range.first);
  if (touched != closed.begin() && std::prev(touched)->second >= range.first) {
    --touched;
  }
  for (; touched != closed.end() && touched->first <= range.end; touched = closed.erase(touched)) {
    range = {std::min(range.first, touched->first), std::max(range.end, touched->second)};
  }
  closed.emplace(range.first, range.end);
}

bool ContextTracker::is_own_and_open(uint64_t context) const {
  const uint64_t number = number_of(context);
  return creator_of(context) == self_ && number != own_.rbegin()->first && own_.contains(number);
}

void ContextTracker::tell_of_gap(Rank to, OwnContexts::iterator next) {
  next->second.told_of_gap.insert(to);
  const uint64_t first = next == own_.begin() ? 0 : std::prev(next)->first + 1;
  effects_.notices.emplace_back(to, Closed{first, next->first});
}

}  // namespace tensorcall::detail
