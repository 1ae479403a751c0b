#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// The worker that opened a context or started a pass, which is in the low bits of its id.
Rank creator_of(uint64_t id);
/// The id that a worker gives to its context or pass of this number. Numbers start at 1.
uint64_t make_group_id(Rank creator, uint64_t number);

/// Which contexts are open on one worker. It takes notices and leaves others among its effects.
/// Notices and calls may arrive in any order.
///
/// A context's opener knows every worker that the context has reached, and tells them when it
/// closes. The notice names the whole *gap* that the context has become part of: the run of closed
/// contexts between two that are still open. A worker keeps these ranges, so a late call cannot
/// bring a context back. It is told again when two of its ranges come to lie in one gap, so it
/// keeps at most one more of them than the opener has open contexts.
///
/// One thread at a time may use it.
class ContextTracker {
 public:
  /// A worker that a third one brought in sends this to the opener.
  struct Joined {
    uint64_t context = 0;
  };
  /// The opener says that its contexts with the numbers from `first` to `end - 1` have closed.
  struct Closed {
    uint64_t first = 0;
    uint64_t end = 0;
  };
  using Notice = std::variant<Joined, Closed>;

  struct Effects {
    std::vector<std::pair<Rank, Notice>> notices;
    std::vector<uint64_t> closed;
  };

  explicit ContextTracker(Rank self);

  uint64_t open();
  /// The context must have been opened here.
  void close(uint64_t context);

  /// A message of an open context is leaving.
  void note_sent(uint64_t context, Rank to);
  /// A message of a context has come. Returns whether the context is open.
  bool note_received(uint64_t context, Rank from);
  void receive(Rank from, Notice notice);
  void lose(Rank peer);

  Effects take_effects() { return std::exchange(effects_, {}); }
  /// Returns how many ranges it keeps. They are all that it knows of others' closed contexts.
  size_t closed_ranges() const;

 private:
  struct Own {
    /// The other workers that the context has reached.
    std::set<Rank> members;
    /// The workers that keep a range in the gap before it.
    std::set<Rank> told_of_gap;
  };
  using OwnContexts = std::map<uint64_t, Own>;

  struct Opener {
    /// The end of each range by its first number. No two touch.
    std::map<uint64_t, uint64_t> closed;
    /// The numbers of its contexts that are open here.
    std::set<uint64_t> joined;
  };

  void handle(Rank from, Joined joined);
  void handle(Rank from, Closed range);
  bool is_own_and_open(uint64_t context) const;
  /// Tells a worker of the gap that ends at `next`.
  void tell_of_gap(Rank to, OwnContexts::iterator next);

  const Rank self_;
  /// The open contexts of this worker's own by their numbers, and last the one that it opens next.
  OwnContexts own_;
  std::map<Rank, Opener> openers_;
  Effects effects_;
};

}  // namespace tensorcall::detail
