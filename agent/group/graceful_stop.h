#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include <tensorcall/agent/calls/service.h>

namespace tensorcall::detail {

/// Finds the moment when every worker has asked to stop and no work remains anywhere.
///
/// The lowest live rank leads. It probes the others in waves, and each answers once it has asked to
/// stop and is idle, with a count of the work that it has ever started. If two waves in a row give
/// the same counts, then between them all were idle at once, and nothing could wake them again.
///
/// A member of a dynamic group waits for nobody to stop. It finishes its own calls, has the others
/// finish theirs to it, and goes once it is idle.
///
/// One thread calls `run`. Messages only fill in the state under `mutex_` and wake it.
class GracefulStop final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Stop;

  explicit GracefulStop(AgentCore& agent) : agent_(agent) {}

  /// Throws a TimeoutError, or in a fixed group a PeerLostError after the survivors have come to
  /// rest.
  void run(Deadline deadline);
  /// Whether the group has agreed to stop, so that a peer's end is no loss.
  bool is_over();

  void on_message(Inbound message) override;
  void on_peer_lost(Rank /*peer*/) override { wake(); }
  void on_stop() override { wake(); }

 private:
  enum class Kind : uint8_t { Hello, Probe, Report, Done, Goodbye };
  using Epochs = std::map<Rank, uint64_t>;
  using Lock = std::unique_lock<std::mutex>;

  struct LostWorker {
    Rank rank;
    std::string description;
  };

  void leave();
  void wait_for(FutureState& future, const std::string& awaited) const;
  void lead();
  Epochs run_wave();
  void follow(Rank leader);
  uint64_t wait_until_idle();
  /// Sends to every peer, and waits until those that live have answered.
  Epochs ask_all(Kind question, const Bytes& body);
  void send(Rank to, Kind kind, Bytes body = {});
  /// Throws if the deadline has passed or the agent has been stopped.
  void check_time(const std::string& awaited) const;
  void wake();

  AgentCore& agent_;
  Deadline deadline_ = kNoDeadline;

  std::mutex mutex_;
  std::condition_variable changed_;
  Epochs answers_;
  std::set<Rank> probed_by_;
  std::optional<std::vector<LostWorker>> verdict_;
};

}  // namespace tensorcall::detail
