#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Moves large messages between two processes on one host, with one copy.
///
///     sender                                  receiver
///     ReadOffer(where the tensors lie)  ->    copies them out of the sender
///                                       <-    ReadDone, or ReadRefused if the system forbids that
///
/// A sender that gives its peer up may free what the peer is still copying. So it first wipes a
/// marker, which the peer reads after the tensors, and a copy whose marker is gone is thrown away.
///
/// Waking a thread takes longer than copying a megabyte, so the thread that receives an offer
/// copies the first few itself. Small calls wait behind that, so all else is left to two threads of
/// this class, which share a large message because one core cannot fill the memory bus.
///
/// A blob that is a SharedSnapshot is mapped, and not copied.
///
/// TensorPipe's channel for the same copy is not used, since it lets all processes of the user
/// trace this one, where Yama would forbid that.
///
/// Any thread may `offer` and ask `is_allowed`. All else happens on the poller's loop.
class DirectReads {
 public:
  struct Outcome {
    /// This is empty if the sender's memory could not be read.
    std::optional<Message> message;
    TensorChannel channel;
  };
  using Done = std::function<void(Outcome)>;

  /// `post` runs a task on the poller's loop.
  DirectReads(const TransportConfig& config, std::function<void(std::function<void()>)> post)
      : config_(config), post_(std::move(post)) {}
  DirectReads(const DirectReads&) = delete;
  DirectReads& operator=(const DirectReads&) = delete;
  ~DirectReads() { close(); }

  /// Starts making offers to a peer on this host.
  void allow(Rank rank);
  bool is_allowed(Rank rank);
  /// Stops that, and returns whether it had been allowed. The offers that are out stay valid.
  bool forbid(Rank rank);
  /// Takes the message and returns the offer to send in its place, or else leaves it alone. The
  /// offer has the message's lane, and `serial` for its id.
  std::optional<Message> offer(Rank to, uint64_t serial, Message& message);
  /// Ends an offer that the peer has answered, and returns its message and the way it was to go.
  Outcome take_back(Rank from, uint64_t serial);

  /// Copies the message that an offer describes. `done` is called on the loop, perhaps at once.
  void read(Rank from, Bytes offer, Done done);

  /// Withdraws the offers to a peer, for good.
  void drop(Rank rank);
  void close();

 private:
  struct Copy;
  struct Peer {
    /// The peer reads this after the tensors. Zero says that they may have been freed meanwhile.
    std::atomic<uint64_t> marker = 0;
    /// Whether this worker has found the peer's marker where the peer says it is.
    std::atomic<bool> has_been_read = false;

    std::mutex mutex;  // Guards the rest, and changes to the marker.
    bool is_allowed = false;
    /// The bytes on offer that the peer's receiving thread is to copy.
    uint64_t direct_bytes = 0;
    std::map<uint64_t, Outcome> offered;
  };

  /// Returns whether there is a thread to run a job.
  bool start_threads();
  void copy_in_background(const std::shared_ptr<Copy>& copy, bool has_room);
  void queue(std::function<void()> job, bool is_urgent);
  void run_jobs();

  const TransportConfig& config_;
  const std::function<void(std::function<void()>)> post_;
  PeerTable<Peer> peers_;
  std::vector<std::thread> threads_;

  std::mutex jobs_mutex_;  // Guards the rest.
  std::condition_variable jobs_changed_;
  std::deque<std::function<void()>> jobs_;
  bool is_closed_ = false;
};

/// Whether Yama keeps a process from reading others of its user, as Ubuntu has it by default.
bool host_restricts_tracing();

}  // namespace tensorcall::detail
