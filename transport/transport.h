#pragma once

#include <memory>
#include <string>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/backend.h>
#include <tensorcall/transport/path.h>
#include <tensorcall/wire/limits.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

class BufferPool;
struct Contact;

struct TransportConfig {
  Backend backend = Backend::Auto;
  bool same_host_shortcuts = true;
  bool pipe_everything = false;
  Limits limits = {};
  std::shared_ptr<BufferPool> buffers = {};
  /// With zero, a silent peer is never given up.
  Duration heartbeat_timeout = {};
  bool device_channels = true;
  bool cuda_gdr = false;
  /// The devices that peers may send to. An empty list allows all.
  std::vector<c10::Device> devices = {};
  bool encrypt = true;
};

/// What a thread does once it has stopped polling.
enum class AfterPolling : uint8_t { Work, Sleep };

/// Moves messages between the workers of a group. Any thread may call any method.
///
/// A message arrives once, unless its peer is reported lost. Messages that share a lane keep their
/// order. Both backends also keep that of messages which fit a frame and have no lane, and a
/// cancellation that overtakes such a call elsewhere is merely missed. The host's blobs of one
/// message are read from the sender's memory in their order.
class Transport {
 public:
  /// One thread at a time, which may be any, calls the receiver. It may send, and must not block.
  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void on_message(Rank from, Message message) = 0;
    /// This is called at most once for a peer, and no message of that peer follows.
    virtual void on_peer_lost(Rank peer, const std::string& cause) = 0;
  };

  virtual ~Transport() = default;

  virtual void start(Receiver& receiver) = 0;

  /// These two are for a group whose members can change. Call them only before `start`, or from
  /// inside `Receiver::on_message`.
  virtual void add_peer(Rank /*peer*/, const Contact& /*contact*/) {}
  /// Reports a peer other than the message's sender lost, for this cause.
  virtual void drop_peer(Rank /*peer*/, const std::string& /*cause*/) {}

  /// Returns whether the transport can send the message's blobs straight from their devices. If
  /// not, they must be copied to the host first.
  virtual bool carries_from_device(Rank /*to*/, const Message& /*message*/) { return false; }
  /// Returns whether the peer would map a shared snapshot, and not copy it.
  virtual bool shares_snapshots_with(Rank /*peer*/) { return false; }
  /// Sends to another worker without blocking. Blobs must not change until they have been sent.
  virtual void send(Rank to, Message message) = 0;

  /// A thread with nothing else to do can take over the receiving, which saves waking another:
  /// between `begin_polling` and `end_polling` it must keep calling `poll`. A transport that cannot
  /// be polled receives on its own threads regardless.
  virtual void begin_polling() {}
  virtual void poll() {}
  virtual void end_polling(AfterPolling /*next*/) {}

  /// Drops every connection, waiting for no peer. The receiver is not called once this returns.
  virtual void close() = 0;

  virtual Traffic traffic() const = 0;
  virtual Path path_to(Rank /*peer*/) const { return {}; }
};

}  // namespace tensorcall::detail
