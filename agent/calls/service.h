#pragma once

#include <array>
#include <string_view>

#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/agent/runtime/stats.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// A message that has arrived, with its attachments opened.
struct Inbound {
  Rank from;
  Charge charge;
  /// The size of the whole message.
  uint64_t bytes;
  Reader in;
  /// If not null, a handler must not see the message before this is done.
  FuturePtr gate = nullptr;
};

/// One of the protocols of an agent. It gets its own messages, and may attach a section to any call
/// or reply.
///
/// Any thread may call these, several at once, and they must not block or run a user's code. A
/// message to oneself is delivered inside `Messenger::send`, so hold no lock while sending.
class Service {
 public:
  virtual ~Service() = default;

  /// An exception from this is logged, and the message is dropped.
  virtual void on_message(Inbound /*message*/) { Reader::fail("it is of an unknown kind"); }
  /// Takes what the same service on a peer gave to `Notices::post`.
  virtual void on_notice(Rank /*from*/, Reader& /*in*/) { Reader::fail("it is an unknown notice"); }

  /// Sees each call and reply once its values are in `out`. What it returns, unless empty, is given
  /// to `detach` on the receiver. If it throws, the message is not sent. Services are asked from
  /// the highest id down, so only the lowest that attaches may do what cannot be undone.
  virtual Bytes attach(Writer& /*out*/, Rank /*to*/, const CallScope& /*scope*/) { return {}; }
  /// Sets up the attachment that codecs will find in `message.in`.
  virtual void detach(Reader& /*section*/, Inbound& /*message*/) {}

  /// A window for that peer may have room again.
  virtual void on_credit(Rank /*peer*/) {}
  virtual void on_peer_joined(Rank /*peer*/) {}
  virtual void on_peer_lost(Rank /*peer*/) {}
  /// The agent is stopping, and nothing more will arrive. Fail every wait.
  virtual void on_stop() {}
  /// The agent's threads are gone. Let go of every object; this may run their destructors.
  virtual void release() {}

  /// Returns what a trace calls a message to this service, or nothing if it is not worth showing.
  virtual std::string_view transfer_name(const Message& message) const {
    return fits_frame(message) ? "" : "arguments";
  }

  /// A graceful stop waits until this holds for all services on all workers.
  virtual bool idle() const { return true; }
  virtual void add_stats(Stats& /*stats*/) const {}
};

/// The service to which each id in a message leads. It does not change once the agent has started.
struct Routes {
  /// Throws a ProtocolError if there is no such service.
  Service& at(ServiceId id) const {
    const auto index = static_cast<size_t>(id);
    if (index >= services.size() || services[index] == nullptr) {
      Reader::fail("it is for an unknown service");
    }
    return *services[index];
  }

  std::array<Service*, kServiceCount> services = {};
};

}  // namespace tensorcall::detail
