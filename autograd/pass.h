#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include <tensorcall/autograd/countdown.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

/// Why a pass failed, and where.
struct PassFailure {
  Rank worker = 0;
  Failure failure;
  /// The node that threw, if one did.
  std::string node = {};
};

/// One backward pass as one worker sees it. It takes messages and leaves others in its outbox, and
/// the messages of a pass may be delivered in any order.
///
/// Marks spread from the roots, and each is reported to the initiator with those that it caused.
/// When none is left unreported, all counts are final, and the initiator says so. A worker whose
/// sends have all been marked knows that by itself, and is not told. Gradients follow the marks as
/// closely as the Countdown allows.
///
/// A worker runs no node while another has yet to start on a window's worth of its gradients. The
/// windows belong to the pass, since a node may wait for another pass between the same workers.
///
/// One thread at a time may use it, with gradients off. No method throws: the pass fails instead.
class Pass {
 public:
  struct MarkId {
    Rank from = 0;
    Rank to = 0;
    uint64_t serial = 0;

    friend auto operator<=>(const MarkId&, const MarkId&) = default;
  };

  /// A mark tells a worker that these tensors, which it sent, will each get one gradient.
  struct Mark {
    uint64_t serial = 0;
    bool retain_graph = false;
    std::vector<uint64_t> sends;
  };
  /// A worker reports each mark to the initiator, with the marks that it caused.
  struct Marked {
    MarkId mark;
    std::vector<MarkId> caused;
    /// Whether all of the worker's sends are marked now.
    bool is_last = false;
  };
  struct MarkingOver {};
  struct Gradient {
    uint64_t send = 0;
    at::Tensor value;
    /// Unless this is 0, the receiver answers with a `Credit` of as many bytes.
    uint64_t charge = 0;
  };
  struct Credit {
    uint64_t bytes = 0;
  };
  /// A worker tells the initiator that all its nodes have run.
  struct Finished {};
  /// A failure goes to the initiator, which passes it on to all the others.
  using Failed = PassFailure;

  using Message = std::variant<Mark, Marked, Gradient, Finished, Failed, Credit, MarkingOver>;

  struct Envelope {
    Rank to = 0;
    Message message;
    /// A gradient is wanted on this device.
    c10::Device device = c10::kCPU;
  };

  Pass(std::shared_ptr<Tape> tape, Rank self, Rank initiator, NestedPass run_nested = {},
       uint64_t window_bytes = UINT64_MAX);

  /// Only the initiator calls this.
  void start(Roots roots, bool retain_graph);
  void receive(Rank from, Message message);
  void fail(PassFailure failure);

  bool runnable() const { return countdown_ && !is_held() && countdown_->runnable(); }
  /// The pass must be runnable. See the Countdown's method.
  bool next_step_is_foreign() const { return countdown_->next_step_is_foreign(); }
  /// Runs at most one node, which can be a user's code.
  void step();
  /// Makes `callback` a step that follows this worker's last node, unless the pass has failed.
  void at_end(std::function<void()> callback);
  /// Tells the initiator if all of this worker's nodes have run.
  void report_progress();

  /// Returns the messages that are to be sent, some of them to this same worker.
  std::vector<Envelope> take_outbox() { return std::exchange(outbox_, {}); }
  const std::vector<Envelope>& outbox() const { return outbox_; }
  /// Fails the pass because a message could not be sent, even if that was to be its last.
  void fail_to_send(Failure failure);

  bool retains_graph() const { return retain_graph_; }
  /// Tells the initiator whether every worker has finished, and another whether it has itself.
  bool succeeded() const { return phase_ == Phase::Succeeded; }
  const std::optional<PassFailure>& failure() const { return failure_; }
  bool over() const { return succeeded() || failure_; }
  /// The workers whose loss fails the pass. The initiator comes to know all that take part.
  const std::set<Rank>& peers() const { return peers_; }
  /// Returns the workers that the initiator has yet to hear from.
  std::set<Rank> awaited() const;

 private:
  enum class Phase : uint8_t { Marking, Running, Succeeded, Failed };

  void handle(Rank from, const Mark& mark);
  void handle(Rank from, const Marked& report);
  void handle(Rank from, MarkingOver over);
  void handle(Rank from, Gradient gradient);
  void handle(Rank from, Finished finished);
  void handle(Rank from, Failed failed);
  void handle(Rank from, Credit credit);

  bool is_held() const;
  /// Returns the charge of a gradient that is leaving.
  uint64_t charge_for(Rank to, const at::Tensor& gradient);
  void send_due_credits();

  bool is_initiator() const { return self_ == initiator_; }
  Countdown& countdown(bool retain_graph);
  std::vector<MarkId> send_marks(const std::vector<Send>& sends);
  void add_peer(Rank peer);
  void account_for(const MarkId& mark);
  void end_marking_if_all_reported();
  void end_marking();
  void end(Phase outcome);

  std::shared_ptr<Tape> tape_;
  const Rank self_;
  const Rank initiator_;
  const NestedPass run_nested_;
  Phase phase_ = Phase::Marking;
  bool retain_graph_ = false;
  /// This exists from the first mark until this worker's nodes have all run.
  std::optional<Countdown> countdown_;
  uint64_t marks_sent_ = 0;
  /// The gradients that have overtaken their marks, with their senders, by the send.
  std::map<uint64_t, std::pair<Rank, Gradient>> early_gradients_;
  std::set<Rank> peers_;
  std::optional<PassFailure> failure_;
  std::vector<Envelope> outbox_;

  const uint64_t window_bytes_;
  /// The bytes sent to each worker that no gradient has charged yet, and those not credited yet.
  std::map<Rank, uint64_t> uncharged_;
  std::map<Rank, uint64_t> uncredited_;
  /// The sender and the charge of each gradient that is queued, or 0 once it has been credited.
  std::list<std::pair<Rank, uint64_t>> queued_charges_;

  // The initiator's. It hears of a mark twice, from its sender and from its receiver, in any order.
  std::set<MarkId> heard_of_once_;
  std::set<Rank> fully_marked_;
  std::set<Rank> unfinished_;
};

}  // namespace tensorcall::detail
