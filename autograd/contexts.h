#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/autograd/context_tracker.h>
#include <tensorcall/autograd/pass_runner.h>
#include <tensorcall/autograd/tape.h>

namespace tensorcall::detail {

/// Joins autograd to the agent: it keeps the open contexts, records the tensors that cross in them,
/// and routes the messages of their passes.
///
/// Any thread may call any method. `mutex_` guards the tracker and the table. Nothing is sent or
/// destroyed under it.
class Contexts final : public Service {
 public:
  Contexts(Runtime& runtime, const Membership& members, Messenger& messenger, Notices& notices,
           Monitor& monitor);

  uint64_t open();
  void close(uint64_t context);
  /// Returns null unless the context is open here.
  std::shared_ptr<Tape> find(uint64_t context) const;
  /// Throws a UsageError unless the context is open here.
  std::shared_ptr<Tape> tape_of(uint64_t context) const;

  /// Leads a backward pass on this thread, and throws its failure.
  void run_pass(uint64_t context, Roots roots, bool retain_graph, Duration timeout);

  void on_message(Inbound message) override;
  void on_notice(Rank from, Reader& in) override;
  Bytes attach(Writer& out, Rank to, const CallScope& scope) override;
  void detach(Reader& section, Inbound& message) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void release() override;
  std::string_view transfer_name(const Message& /*message*/) const override {
    return "backward message";
  }
  bool idle() const override { return passes_led_ == 0; }
  void add_stats(Stats& stats) const override;

 private:
  struct OpenContext {
    std::shared_ptr<Tape> tape = std::make_shared<Tape>();
    std::map<uint64_t, std::shared_ptr<PassRunner>> passes;
  };

  /// Changes the tracker under the lock, then carries out the effects without it.
  template <class Change>
  void update(Change change);
  /// Drops a pass that has succeeded. One that failed stays until its context closes, so that its
  /// late messages do not start it again.
  void forget(const PassAddress& address);
  /// This needs the lock. Throws a UsageError unless the context is open here.
  void check_open(uint64_t context) const;
  std::vector<std::shared_ptr<PassRunner>> all_passes() const;
  PassFailure closure_of(uint64_t context) const;

  Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  Notices& notices_;
  const PassHost host_;

  std::atomic<size_t> passes_led_ = 0;
  mutable std::mutex mutex_;
  ContextTracker tracker_;
  std::unordered_map<uint64_t, OpenContext> contexts_;
  uint64_t passes_started_ = 0;
};

}  // namespace tensorcall::detail
