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
/// closes. It tells them by a census of all its contexts, so a worker that keeps just the latest
/// census of each opener knows a closed context for ever, and a late call cannot bring one back.
///
/// One thread at a time may use it.
class Roster {
 public:
  /// To the opener, from a worker that a third one brought in.
  struct Joined {
    uint64_t context = 0;
  };
  /// From the opener: all its contexts up to `newest` have closed, except for `open`, which is
  /// sorted.
  struct Census {
    uint64_t newest = 0;
    std::vector<uint64_t> open;
  };
  using Notice = std::variant<Joined, Census>;

  struct Effects {
    std::vector<std::pair<Rank, Notice>> notices;
    std::vector<uint64_t> closed;
  };

  explicit Roster(Rank self) : self_(self) {}

  uint64_t open();
  /// For a context that was opened here.
  void close(uint64_t context);

  /// A message of an open context is leaving.
  void note_sent(uint64_t context, Rank to);
  /// A message of a context has come. Returns whether the context is open.
  bool note_received(uint64_t context, Rank from);
  void receive(Rank from, Notice notice);
  void lose(Rank peer);

  Effects take_effects() { return std::exchange(effects_, {}); }

 private:
  struct Opener {
    Census census;
    /// Its contexts that are open here.
    std::set<uint64_t> joined;
  };

  void handle(Rank from, Joined joined);
  void handle(Rank from, Census census);
  Census take_census() const;

  const Rank self_;
  uint64_t opened_ = 0;
  /// The contexts opened here, each with the other workers that it has reached.
  std::map<uint64_t, std::set<Rank>> own_;
  std::map<Rank, Opener> openers_;
  Effects effects_;
};

}  // namespace tensorcall::detail
