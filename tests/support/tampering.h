#pragma once

#include <functional>

#include <tensorcall/rpc/start.h>

namespace tensorcall::test {

using detail::Message;
using detail::ServiceId;

/// What becomes of a message. One that waits also holds up those behind it in its lane, as on a
/// real transport.
struct Fate {
  /// 0 drops it.
  int copies = 1;
  Duration delay = {};
  /// If set, the message waits until this is done.
  Future<void> hold = {};
};

/// A `Setup::wrap` that lets `decide` rule on each message that the worker sends to another.
/// `decide` is called by one thread at a time.
detail::TransportWrapper tamper(std::function<Fate(int to, const Message&)> decide);

}  // namespace tensorcall::test
