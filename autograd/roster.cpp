#include <algorithm>

#include <tensorcall/autograd/roster.h>

namespace tensorcall::detail {
namespace {

bool shows_closed(const Roster::Census& census, uint64_t context) {
  return context <= census.newest && !std::ranges::binary_search(census.open, context);
}

bool is_later(const Roster::Census& a, const Roster::Census& b) {
  return a.newest != b.newest ? a.newest > b.newest : a.open.size() < b.open.size();
}

}  // namespace

Rank creator_of(uint64_t id) {
  return static_cast<Rank>(id & ((uint64_t{1} << kRankBits) - 1));
}

uint64_t make_group_id(Rank creator, uint64_t number) {
  return number << kRankBits | static_cast<uint64_t>(creator);
}

uint64_t Roster::open() {
  const uint64_t context = make_group_id(self_, ++opened_);
  own_.try_emplace(context);
  return context;
}

void Roster::close(uint64_t context) {
  if (const auto closed = own_.extract(context)) {
    effects_.closed.push_back(context);
    for (const Rank member : closed.mapped()) {
      effects_.notices.emplace_back(member, take_census());
    }
  }
}

void Roster::note_sent(uint64_t context, Rank to) {
  if (const auto found = own_.find(context); found != own_.end() && to != self_) {
    found->second.insert(to);
  }
}

bool Roster::note_received(uint64_t context, Rank from) {
  const Rank rank = creator_of(context);
  if (rank == self_) {
    return own_.contains(context);
  }
  Opener& opener = openers_[rank];
  if (shows_closed(opener.census, context)) {
    return false;
  }
  if (opener.joined.insert(context).second && from != rank) {
    effects_.notices.emplace_back(rank, Joined{context});
  }
  return true;
}

void Roster::receive(Rank from, Notice notice) {
  std::visit([&](auto& content) { handle(from, std::move(content)); }, notice);
}

void Roster::lose(Rank peer) {
  handle(peer, Census{UINT64_MAX, {}});
}

void Roster::handle(Rank from, Joined joined) {
  if (own_.contains(joined.context)) {
    note_sent(joined.context, from);
  } else {
    effects_.notices.emplace_back(from, take_census());
  }
}

void Roster::handle(Rank from, Census census) {
  Opener& opener = openers_[from];
  if (!is_later(census, opener.census)) {
    return;
  }
  opener.census = std::move(census);
  std::erase_if(opener.joined, [&](uint64_t context) {
    const bool closed = shows_closed(opener.census, context);
    if (closed) {
      effects_.closed.push_back(context);
    }
    return closed;
  });
}

Roster::Census Roster::take_census() const {
  Census census{make_group_id(self_, opened_), {}};
  census.open.reserve(own_.size());
  for (const auto& [context, members] : own_) {
    census.open.push_back(context);
  }
  return census;
}

}  // namespace tensorcall::detail
