#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::test {

/// Joins a group's transports in memory. It keeps to the contract of `Transport` and to no more:
/// only a lane keeps its order, and a message's blobs are read as late as its arrival.
///
/// Any thread may call any method. `mutex_` guards all, and is held while a test's functions run.
/// The network must outlive the closing of its transports.
class Network {
 public:
  using Rank = detail::Rank;
  using Message = detail::Message;
  using Latency = std::function<Duration(const Message&)>;
  using Filter = std::function<bool(Rank from, Rank to, const Message&)>;
  using Trace = std::function<void(const std::string& line)>;

  /// If `trace` is given, it gets a line for each message and each loss that is delivered.
  explicit Network(int size, Trace trace = nullptr);
  ~Network();

  /// May be called once for each rank.
  std::unique_ptr<detail::Transport> transport_of(Rank rank);

  /// Decides how long each message takes from now on, and so which overtake which. At first all
  /// take the same time. The news of a loss is timed like an empty message.
  void set_latency(Latency latency);
  /// Holds back the messages that match, and those behind them in their lanes, until `resume`.
  void pause(Filter filter);
  void resume() { pause(nullptr); }
  /// Makes the two lose each other. What is on its way and would arrive after that news is lost.
  void cut(Rank a, Rank b);
  /// Cuts a worker from all the others, as the closing of its transport does.
  void cut_off(Rank rank);
  bool is_cut(Rank a, Rank b) const;
  bool has_cuts() const;
  /// Whether every transport has closed.
  bool is_closed() const;

  /// Is equal for two runs if the same messages arrived in the same order.
  uint64_t fingerprint() const;

 private:
  class Endpoint;
  struct Packet;
  struct Inbox;
  using Lock = std::unique_lock<std::mutex>;

  void send(Rank from, Rank to, Message message);
  void close(Rank rank);
  void receive_until_closed(Rank rank);
  detail::Deadline deliver_due(Rank rank, Lock& lock);
  void record(Rank to, const Packet& packet);

  const Trace trace_;
  mutable std::mutex mutex_;
  std::vector<Inbox> inboxes_;
  Latency latency_;
  Filter paused_;
  uint64_t fingerprint_ = 0;
};

}  // namespace tensorcall::test
