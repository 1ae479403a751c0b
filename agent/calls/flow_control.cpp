#include <bit>

#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

// This is more than the two sides keep for a call beside its bytes.
constexpr uint64_t kLeastCharge = 4096;
// What is finished and not yet credited takes room from the sender.
constexpr uint64_t kMostUncredited = uint64_t{16} << 20U;

}  // namespace

Charge Charge::of(const Message& message) {
  const Header& header = message.header;
  if (header.window == Window::None) {
    return {};
  }
  if (header.window > Window::Replies || header.window_bits >= 64) {
    Reader::fail("it names a window that cannot be");
  }
  return {header.window, std::max(message.total_bytes(), kLeastCharge),
          std::min((uint64_t{1} << header.window_bits) / 4, kMostUncredited)};
}

FlowControl::Account& FlowControl::account(Rank peer, Window window) {
  return accounts_[peer].at(static_cast<size_t>(window) - 1);
}

bool FlowControl::has_room(Rank to, Window window, bool reserve) {
  const Account& mine = account(to, window);
  const uint64_t credited = mine.credited;
  const uint64_t queued = std::max<uint64_t>(mine.charged, credited) - credited;
  return queued / (reserve ? 2 : 1) < window_bytes_;
}

void FlowControl::charge(Rank to, Window window, Message& message) {
  message.header.window = window;
  message.header.window_bits = static_cast<uint8_t>(std::bit_width(window_bytes_) - 1);
  account(to, window).charged += Charge::of(message).bytes;
}

void FlowControl::drop_blobs(Rank to, Message& message) {
  const Charge before = Charge::of(message);
  message.blobs.clear();
  if (before.window != Window::None) {
    account(to, before.window).charged -= before.bytes - Charge::of(message).bytes;
  }
}

void FlowControl::credit(Rank from, Window window, uint64_t total) {
  std::atomic<uint64_t>& credited = account(from, window).credited;
  uint64_t known = credited;
  while (known < total && !credited.compare_exchange_weak(known, total)) {
  }
}

std::optional<uint64_t> FlowControl::finish(Rank from, const Charge& charge) {
  if (charge.window == Window::None) {
    return std::nullopt;
  }
  Account& theirs = account(from, charge.window);
  const uint64_t total = theirs.finished += charge.bytes;
  for (uint64_t reported = theirs.reported; total >= reported + charge.bytes_per_credit;) {
    if (theirs.reported.compare_exchange_weak(reported, total)) {
      return total;
    }
  }
  return std::nullopt;
}

}  // namespace tensorcall::detail
