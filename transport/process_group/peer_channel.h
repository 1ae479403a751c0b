#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include <tensorcall/transport/heartbeat.h>
#include <tensorcall/transport/process_group/secure_exchange.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Messages to and from one peer over a c10d backend, in order.
///
/// A receive must be posted with room enough, so messages go in batches of manifests that fit a
/// fixed envelope, each followed by its bulk. The backend only offers blocking waits, and a dead
/// peer wakes only a receive that names it and has not begun. Hence three threads: one sends, one
/// receives, and one watches for the peer to die in mid-transfer or to give up on us.
///
/// The two first shake hands as over a socket, and unless they share a host each piece is
/// encrypted.
///
/// Any thread may call any method. `mutex_` guards the queue and the flags.
class PeerChannel {
 public:
  /// `receiver` hears of the channel's end as a loss: once, after the last message.
  /// `credentials` must outlive the channel.
  PeerChannel(SharedBackend& shared, Rank peer, const TransportConfig& config,
              const Credentials& credentials, Transport::Receiver& receiver);
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;
  /// Drops what has not been sent, and joins the threads.
  ~PeerChannel();

  /// Starts the threads. Messages can be queued before.
  void start();
  void send(Message message);
  /// Returns when to call it again. Only one thread does.
  Deadline check_heartbeat();
  /// Tells the peer, after what is queued, that nothing more will come.
  void say_goodbye();
  void wait_until_sent(Deadline deadline);
  void stop();

 private:
  void keep_sending();
  void send_batch(const std::shared_ptr<std::vector<Message>>& batch, bool is_last);
  void keep_receiving();
  /// Returns whether more will come.
  bool receive_batch();
  void deliver(Message message);
  void watch();
  void give_up(const std::string& cause);

  Exchange exchange_;
  SecureExchange secure_;
  const TransportConfig config_;
  Transport::Receiver& receiver_;
  // An interrupted receive stays posted, so what it points at is kept.
  std::unique_ptr<char[]> envelope_;
  char watched_byte_ = 0;
  Heartbeat heartbeat_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable ended_;
  std::deque<Message> queue_;
  bool is_open_ = false;
  bool closing_ = false;
  bool sender_done_ = false;
  bool receiver_done_ = false;
  std::string cause_;

  std::vector<std::thread> threads_;
};

}  // namespace tensorcall::detail
