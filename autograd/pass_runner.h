#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/messenger.h>
#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/autograd/pass.h>

namespace tensorcall::detail {

/// Starts every message of a pass.
struct PassAddress {
  uint64_t context = 0;
  uint64_t pass = 0;
};

/// What the passes on one worker share.
struct PassHost {
  Runtime& runtime;
  const Membership& members;
  Messenger& messenger;
  Monitor& monitor;
  std::function<void(uint64_t context, Roots, bool retain_graph)> run_nested;
  std::function<void(const PassAddress&)> on_success;
};

/// Sends some of a pass's messages as one. Their gradients are wanted on `device`. Throws a
/// UsageError if that is over the agent's limits.
void send_pass_messages(Messenger& messenger, const PassAddress& address, Rank to,
                        const std::vector<Pass::Message>& messages, c10::Device device = c10::kCPU);

/// Joins a Pass to the agent's threads and transport. On the initiator, the thread that called
/// `backward` does the work. Elsewhere a pool task does whenever there is some, and ends when there
/// is none.
///
/// Any thread may post to it. `mutex_` guards the mailbox; the pass belongs to the thread at work.
class PassRunner : public std::enable_shared_from_this<PassRunner> {
 public:
  PassRunner(const PassHost& host, const PassAddress& address, std::shared_ptr<Tape> tape);

  /// Runs the pass to its end on the initiator's thread, and throws its failure.
  void lead(Roots roots, bool retain_graph, Duration timeout);

  /// Takes a message whose address has been read.
  void post(Inbound message);
  void post_failure(PassFailure failure);
  void post_loss_of_a_peer();

 private:
  void enqueue(Task event);
  /// Works off the mailbox on a thread of the pool.
  void attend();
  /// Returns when the pass can get no further without mail.
  void work();
  void run_nodes();
  /// Outside a graph task of libtorch's, it stops at a step that needs one.
  void run_steps(bool is_in_graph_task);
  void read_mail();
  /// Returns whether the outbox may stay for the next step, since a gradient could then join it.
  bool outbox_can_wait();
  void send_outbox();
  void fail_if_a_peer_is_lost();
  void wait_for_mail(Deadline deadline, Duration timeout);
  PassFailure timeout_failure(Duration timeout) const;

  const PassHost& host_;
  const PassAddress address_;
  Pass pass_;
  /// The outbox is held back no longer than this.
  Deadline outbox_due_ = kNoDeadline;

  std::mutex mutex_;
  std::vector<Task> mailbox_;
  /// This is set while a thread is sure to look at the mailbox.
  bool attended_;
  /// This is set while the initiator's thread waits.
  FuturePtr wakeup_;
};

}  // namespace tensorcall::detail
