#pragma once

#include <string_view>
#include <vector>

#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/agent/runtime/stats.h>
#include <tensorcall/wire/frame.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// What a message took of its sender's window, and must be given back. See windows.h.
struct Charge {
  Window window = Window::None;
  uint64_t bytes = 0;
  uint64_t bytes_per_credit = 0;
};

/// A message that has arrived, with its attachments opened.
struct Inbound {
  Rank from;
  Charge charge;
  /// Of the whole message.
  uint64_t bytes;
  Reader in;
  /// If not null, a handler must not see the message before this is done.
  FuturePtr gate = nullptr;
};

/// The seam by which a protocol joins the agent: it gets its own messages, and may attach to any.
/// A subclass names its id in `kService`.
///
/// Any thread may call these, several at once, and they must not block or run a user's code. A
/// message to oneself is delivered inside `AgentCore::send`, so hold no lock while sending.
class Service {
 public:
  virtual ~Service() = default;

  /// What it throws marks the message as bad, and is logged.
  virtual void on_message(Inbound /*message*/) { Reader::fail("it is of an unknown kind"); }
  /// Takes what the same service on a peer gave to `Notices::post`.
  virtual void on_notice(Rank /*from*/, Reader& /*in*/) { Reader::fail("it is an unknown notice"); }

  /// Sees each call and reply once its values are in `out`. What it returns, unless empty, is given
  /// to `detach` on the receiver. If it throws, the message is not sent. Services are asked from
  /// the highest id down, so only the lowest that attaches may do what cannot be undone.
  virtual Bytes attach(Writer& /*out*/, Rank /*to*/, const CallScope& /*scope*/) { return {}; }
  /// Sets up the attachment that codecs will find in `message.in`.
  virtual void detach(Reader& /*section*/, Inbound& /*message*/) {}

  /// The peer takes no more calls, and is finishing those that it has.
  virtual void on_peer_leaving(Rank /*peer*/) {}
  virtual void on_peer_lost(Rank /*peer*/) {}
  /// The agent is stopping, and nothing more will arrive. Fail every wait.
  virtual void on_stop() {}
  /// The agent's threads are gone. Let go of every object; this may run their destructors.
  virtual void release() {}

  /// What a trace calls the travel of a message to this service. Empty if it is not worth showing.
  virtual std::string_view transfer_name(const Message& message) const {
    return fits_frame(message) ? "" : "arguments";
  }

  /// A graceful stop waits until this holds for all services on all workers.
  virtual bool idle() const { return true; }
  virtual void add_stats(Stats& /*stats*/) const {}
};

}  // namespace tensorcall::detail
