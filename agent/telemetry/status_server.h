#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/telemetry/status_protocol.h>
#include <tensorcall/base/datagram.h>
#include <tensorcall/transport/rendezvous/group_config.h>

namespace tensorcall::detail {

/// Answers the questions of status_protocol.h on a thread that sleeps until there is one. It uses
/// neither the pool nor the transport, so it answers when they are stuck, and no member notices it.
///
/// The state is that thread's, which the methods stop before they touch it.
class StatusServer {
 public:
  /// This fills in a report's phase and stats.
  using Describe = std::function<void(StatusReport&)>;

  /// `own_socket` and `store_reservation` may be empty.
  StatusServer(const Membership& members, std::string job, const std::optional<GroupConfig>& group,
               Descriptor own_socket, const Descriptor& store_reservation, Describe describe);
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer();

  /// Closes the sockets at the store's port.
  void leave_meeting_place();

 private:
  struct Snapshot {
    std::string nonce;
    Bytes report;
  };

  void attend_meeting_place(const GroupConfig& group, const Descriptor& store_reservation);
  void stop_thread();
  void serve();
  void answer(const Descriptor& socket, const Datagram& question);
  const Bytes* find_snapshot(const StatusQuestion& question, bool is_local);
  StatusReport make_report() const;

  const Membership& members_;
  const std::string job_;
  const std::string place_;
  const Describe describe_;
  const Signer signer_;
  Endpoint own_endpoint_;
  /// The worker's own come first.
  std::vector<Descriptor> sockets_;
  size_t own_sockets_ = 0;
  std::deque<Snapshot> snapshots_;
  EventFd wakeup_;
  std::thread thread_;
};

}  // namespace tensorcall::detail
