#include <bit>

#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/rpc/agent_core.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// More than the two sides keep for a call beside its bytes.
constexpr uint64_t kLeastCharge = 4096;
// What is finished and not yet credited takes room from the sender.
constexpr uint64_t kMostUncredited = uint64_t{16} << 20U;

}  // namespace

Charge Windows::charge_of(const Message& message) {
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

Windows::Account& Windows::account(Rank peer, Window window) {
  return accounts_[peer].at(static_cast<size_t>(window) - 1);
}

bool Windows::has_room(Rank to, Window window, bool reserve) {
  const Account& mine = account(to, window);
  const uint64_t credited = mine.credited;
  const uint64_t queued = std::max<uint64_t>(mine.charged, credited) - credited;
  const Membership& members = agent_.members();
  return queued / (reserve ? 2 : 1) < agent_.limits().max_queued_bytes || agent_.stopped() ||
         (window == Window::Replies ? members.is_lost(to) : !members.takes_calls(to));
}

bool Windows::wait_for_room(Rank to, Window window, Deadline deadline, bool reserve) {
  std::unique_lock lock(mutex_);
  while (!has_room(to, window, reserve)) {
    if (Clock::now() >= deadline) {
      return false;
    }
    sleep_on(changed_, lock, deadline);
  }
  return true;
}

bool Windows::hold_until_replies_fit(Rank peer, Task resume) {
  const std::scoped_lock lock(mutex_);
  const bool is_full = !has_room(peer, Window::Replies);
  if (is_full) {
    held_.emplace(peer, std::move(resume));
  }
  return is_full;
}

void Windows::resume_held(std::unique_lock<std::mutex> lock, std::optional<Rank> peer) {
  std::vector<Task> resumed;
  auto [next, end] = peer ? held_.equal_range(*peer) : std::pair(held_.begin(), held_.end());
  while (next != end) {
    if (const auto entry = next++; has_room(entry->first, Window::Replies)) {
      resumed.push_back(std::move(held_.extract(entry).mapped()));
    }
  }
  lock.unlock();
  for (Task& resume : resumed) {
    resume();
  }
}

void Windows::charge(Rank to, Window window, Message& message) {
  message.header.window = window;
  message.header.window_bits =
      static_cast<uint8_t>(std::bit_width(agent_.limits().max_queued_bytes) - 1);
  account(to, window).charged += charge_of(message).bytes;
}

void Windows::drop_blobs(Rank to, Message& message) {
  const Charge before = charge_of(message);
  message.blobs.clear();
  if (before.window != Window::None) {
    account(to, before.window).charged -= before.bytes - charge_of(message).bytes;
    wake();
  }
}

void Windows::give_back(Rank from, const Charge& charge) {
  if (charge.window == Window::None) {
    return;
  }
  Account& theirs = account(from, charge.window);
  const uint64_t total = theirs.finished += charge.bytes;
  uint64_t reported = theirs.reported;
  do {
    if (total < reported + charge.bytes_per_credit) {
      return;
    }
  } while (!theirs.reported.compare_exchange_weak(reported, total));
  if (from == agent_.rank()) {
    credit(from, charge.window, total);
  } else {
    agent_.send(from, {make_header(kService, charge.window, total)});
  }
}

void Windows::on_message(Inbound message) {
  const Header& header = message.in.header();
  credit(message.from, static_cast<Window>(header.kind), header.id);
}

void Windows::credit(Rank peer, Window window, uint64_t total) {
  Account& mine = account(peer, window);
  std::unique_lock lock(mutex_);
  mine.credited = std::max<uint64_t>(mine.credited, total);
  changed_.notify_all();
  resume_held(std::move(lock), peer);
}

void Windows::wake() {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  resume_held(std::move(lock), std::nullopt);
}

}  // namespace tensorcall::detail
