#pragma once

#include <map>
#include <mutex>
#include <string>

#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/coordination/names.h>

namespace tensorcall::detail {

/// The names of a group. No worker leads, so none takes the others' names along when it dies: each
/// keeps what it has published itself.
///
/// A publisher first asks every member whether that one has the name, or is claiming it too. Of two
/// that claim it at once, the lower rank gets it. The publisher then tells all members, and later
/// each newcomer. What they note is only a hint: a lookup asks the publisher, and drops a hint that
/// proves stale.
///
/// Any thread may call any method. `mutex_` guards the tables.
class NameService final : public Service {
 public:
  static void add_to(Registry& registry);

  NameService(Runtime& runtime, const Membership& members, Notices& notices)
      : runtime_(runtime), members_(members), notices_(notices) {}

  void publish(const std::string& name, Publication publication);
  void unpublish(const std::string& name);
  Publication lookup(const std::string& name, Duration timeout);
  WorkerInfo wait_for_worker(const std::string& name, Duration timeout);

  void on_notice(Rank from, Reader& in) override;
  void on_peer_joined(Rank peer) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void release() override;
  void add_stats(Stats& stats) const override;

 private:
  struct Entry {
    Publication publication;
    /// This orders the notices of one publisher. It is 0 while the name is being claimed.
    uint64_t serial = 0;
    /// A worker of lower rank that has claimed the name meanwhile.
    std::optional<Rank> rival = {};
  };
  struct Notice {
    std::string name;
    uint64_t serial;
    bool is_published;
  };
  using Hint = std::pair<std::string, Rank>;

  /// Returns the member that has the name, if any has.
  std::optional<Rank> ask_members(const std::string& name);
  bool objects_to(Rank claimant, const std::string& name);
  std::optional<Publication> find_own(const std::string& name) const;
  std::vector<Rank> others() const;
  void tell_all(const Notice& notice);
  /// Wakes the waits, and releases the lock.
  void announce_change(std::unique_lock<std::mutex>& lock);
  /// Releases the lock while it waits. Returns false if nothing has changed by the deadline.
  bool wait_for_change(std::unique_lock<std::mutex>& lock, Deadline deadline);

  Runtime& runtime_;
  const Membership& members_;
  Notices& notices_;

  mutable std::mutex mutex_;
  std::map<std::string, Entry> own_;
  uint64_t serials_ = 0;
  /// Who has published what, this worker included, with the notice's serial.
  std::map<Hint, uint64_t> hints_;
  FuturePtr change_ = std::make_shared<FutureState>();
};

}  // namespace tensorcall::detail

template <>
struct tensorcall::Codec<tensorcall::detail::Publication> {
  static constexpr std::string_view name = "publication";
  static void encode(Writer& out, const detail::Publication& publication) {
    out.write(publication.type);
    detail::write_ref(out, publication.handle);
  }
  static detail::Publication decode(Reader& in) {
    return {in.read<std::string>(), detail::read_ref(in)};
  }
};
