#pragma once

#include <deque>
#include <functional>
#include <unordered_map>
#include <variant>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Restores the order of each lane among one peer's messages, of which some come over the control
/// link and some through the pipe.
///
/// For a piped message in a lane, the link carries a placeholder with the same ticket. The link
/// thus shows the order, and a placeholder holds back its own lane and no other. A piped message
/// with no placeholder counts as one of the link's.
class Resequencer {
 public:
  explicit Resequencer(std::function<void(Message)> deliver) : deliver_(std::move(deliver)) {}

  void on_link_message(Message message);
  void on_placeholder(uint64_t lane, uint64_t ticket);
  void on_pipe_message(uint64_t ticket, Message message);

 private:
  void drain(uint64_t lane);

  std::function<void(Message)> deliver_;
  std::unordered_map<uint64_t, std::deque<std::variant<uint64_t, Message>>> held_by_lane_;
  std::unordered_map<uint64_t, Message> piped_by_ticket_;
};

}  // namespace tensorcall::detail
