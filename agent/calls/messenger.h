#pragma once

#include <span>

#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/calls/service.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/bulk/staging.h>

namespace tensorcall::detail {

/// Carries the services' messages to and from the transport, with their attachments and within the
/// windows of flow control. As a service itself, it takes the peers' credits.
///
/// Any thread may call any method.
class Messenger final : public Service {
 public:
  Messenger(Runtime& runtime, const Membership& members, Transport& transport, const Routes& routes,
            const Limits& limits, std::shared_ptr<BufferPool> buffers);

  const Limits& limits() const { return limits_; }

  /// Starts a message of a user's values.
  Writer make_writer() const;
  /// Finishes such a message, whose size has been checked: adds the services' attachments, and
  /// copies the tensors that could still change. If it returns, the message must be sent.
  Message finish(Writer&& out, Rank to, const CallScope& scope);
  /// Copies the tensors that could still change, for a message that is to be sent to all of these.
  void snapshot(Message& message, std::span<const Rank> receivers) const;
  /// Orders the sending of the devices' tensors after the work on this thread's streams. `finish`
  /// does this too.
  void fence_device_tensors(Rank to, Message& message) const;
  void send(Rank to, Message message);
  /// Opens the message's attachments, and hands it to its service.
  void receive(Rank from, Message message);

  // These are those of FlowControl.
  bool has_room(Rank to, Window window, bool reserve = false) {
    return flow_.has_room(to, window, reserve);
  }
  void charge(Rank to, Window window, Message& message) { flow_.charge(to, window, message); }
  /// Returns the bytes of a message that has been dealt with to its sender's window.
  void give_back(Rank from, const Charge& charge);

  /// Checks a rank that came in a message, while receiving and with no lock held. In a dynamic
  /// group an unknown one could not reach this worker when it joined, and so counts as lost.
  void check_member(int64_t rank);
  /// Drops every connection. Nothing is received once this returns.
  void close();

  void on_message(Inbound message) override;
  void add_stats(Stats& stats) const override;

 private:
  void announce_credit(Rank peer);
  void on_device_failed(Rank to, Message& message, const std::string& cause);
  void trace_transfer(TraceKind kind, Rank peer, const Message& message) const;

  Runtime& runtime_;
  const Membership& members_;
  Transport& transport_;
  const Routes& routes_;
  const Limits limits_;
  const std::shared_ptr<BufferPool> buffers_;
  const Writer::Allocator allocate_ = [this](size_t size) { return buffers_->allocate(size); };
  FlowControl flow_;
  Staging staging_;
};

}  // namespace tensorcall::detail
