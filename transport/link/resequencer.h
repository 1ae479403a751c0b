#pragma once

#include <deque>
#include <functional>
#include <unordered_map>
#include <variant>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Restores the order of each lane among one peer's messages, of which small ones come over the
/// link and bulk ones by another way.
///
/// For a bulk message in a lane, the link carries a placeholder with the id that it bears. The link
/// thus shows the order, and a placeholder holds back its own lane and no other. A bulk message
/// with no placeholder counts as one of the link's.
class Resequencer {
 public:
  explicit Resequencer(std::function<void(Message)> deliver) : deliver_(std::move(deliver)) {}

  void on_link_message(Message message);
  void on_placeholder(uint64_t lane, uint64_t placeholder);
  void on_bulk_message(uint64_t placeholder, Message message);

 private:
  void drain(uint64_t lane);

  std::function<void(Message)> deliver_;
  std::unordered_map<uint64_t, std::deque<std::variant<uint64_t, Message>>> held_by_lane_;
  std::unordered_map<uint64_t, Message> bulk_by_placeholder_;
};

}  // namespace tensorcall::detail
