#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/transport/tensorpipe/pipes.h>

namespace tensorcall::detail {

/// The pipes that move tensors from device to device. A worker that never sends or gets one starts
/// no channel, and so leaves its GPUs alone.
///
/// TensorPipe ends the process if two devices have no channel, or if a channel does not know the
/// peer's device. So the two sides first show each other their channels' descriptors, and try them
/// where an exception can be caught:
///
///     sender                                         peer
///     ChannelQuestion(list, handles)   -- link ->    removes the channels that do not work for it
///     does the same                    <- link --    ChannelAnswer(list)
///
/// A peer that has yet to start the device in question, or has no memory there for a
/// `discard_buffer`, answers with nothing. It is asked again with the next tensor.
///
/// What is left names a set of pipes with just these channels. Until its pipe is open, and for
/// devices that no channel joins, `carries` says no, and the tensors go through the host. So no
/// loop ever writes a backlog, which it must not: the first write of a channel can wait for the
/// device.
///
/// Any thread may call `carries`, `send` and `device_bytes`. All else happens on the poller's loop.
class DevicePipes {
 public:
  struct PeerConfig {
    std::string name;
    /// Whether the peer seems to be on this host, so that the channels for that are worth a try.
    bool nearby = false;
  };

  /// The purposes of its sets lie above `base_purpose`.
  DevicePipes(uint32_t base_purpose, const Pipes::Shared& shared)
      : base_purpose_(base_purpose),
        shared_(shared),
        channels_(shared.config.device_channels ? device_channels() : nullptr) {}

  void add_peer(Rank rank, PeerConfig config) { peers_[rank].config = std::move(config); }
  /// Whether each blob that is on a device has a channel to its target.
  bool carries(Rank to, const Message& message);
  /// `carries` must have returned true for the message.
  void send(Rank to, uint64_t placeholder, Message message);
  /// Returns the bytes that have been sent from devices.
  uint64_t device_bytes() const { return device_bytes_; }

  void on_question(Rank from, Bytes body);
  void on_answer(Rank from, Bytes body);
  /// Returns the set of pipes that a connection's purpose names.
  Pipes& pipes_for(uint32_t purpose);
  void drop(Rank rank);
  /// Call this only after the loop has stopped.
  void close();

 private:
  using DeviceIndices = std::pair<int32_t, int32_t>;
  /// What a kind of channel says of each device, by its index.
  using Descriptors = std::map<int32_t, std::string>;
  struct ChannelList {
    std::string type_name;
    /// Each kind has an entry, which is empty if the kind is not to be used.
    std::vector<Descriptors> by_kind;
    /// The devices that may be sent to. An empty set allows all.
    std::set<int32_t> listed;
  };

  struct Question {
    ChannelList channels;
    /// The peer's device for the tensor that has led to the question.
    int32_t target;
    /// A handle for each kind of channel that makes one.
    std::map<size_t, std::string> trial_handles;
  };

  struct Peer {
    PeerConfig config;

    std::mutex mutex;  // Guards the rest.
    bool asked = false;
    /// The pairs of a device here and one on the peer that a channel connects.
    std::set<DeviceIndices> joined;
    Pipes* pipes = nullptr;
  };

  /// Starts the loop on first use. Returns false while there is no descriptor or thread for it.
  bool has_loop();
  void ask(Rank rank, c10::Device source, c10::Device target);
  /// Whether this worker can take tensors on that device through a channel.
  bool is_ready(c10::Device target) const;
  bool opens_trial_handle(size_t kind, const Peer& peer, const Question& question) const;
  ChannelList channels_for(const Peer& peer);
  /// Starts the channel on first use. Returns null if it cannot work.
  const tensorpipe::channel::Context* sample_of(size_t kind);
  std::vector<DeviceIndices> joined_by(size_t kind, Rank peer, const ChannelList& mine,
                                       const ChannelList& theirs);

  const uint32_t base_purpose_;
  const Pipes::Shared& shared_;
  const DeviceChannels* const channels_;
  /// A channel of each kind that was tried, only to be asked about devices.
  std::map<size_t, std::shared_ptr<tensorpipe::channel::Context>> samples_;
  /// A kind that serves one peer in each process goes to the first peer to show its descriptors.
  std::map<std::pair<size_t, Descriptors>, Rank> first_to_show_;
  /// A channel's callbacks can wait for its device, so they do not share the port's loop.
  std::shared_ptr<EventLoop> loop_;
  std::map<uint32_t, std::unique_ptr<Pipes>> sets_;
  PeerTable<Peer> peers_;
  std::atomic<uint64_t> device_bytes_ = 0;
  /// Once a channel has thrown, this worker neither sends through any nor agrees to another.
  const std::shared_ptr<std::atomic<bool>> has_failed_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace tensorcall::detail
