#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <tensorcall/agent/calls/messenger.h>

namespace tensorcall::detail {

class NameService;

/// What the streams and queues of one worker have of it. They come and go, so this passes the
/// worker's events on to them.
///
/// Any thread may call any method. `mutex_` guards the table.
class Coordinator final : public Service {
 public:
  /// A stream or a queue.
  class Part : public Service {
   public:
    /// This member of a dynamic group is about to leave it, and will wait for the calls to it.
    virtual void on_leaving() {}
  };

  Coordinator(const Membership& members, Messenger& messenger, NameService& names)
      : members_(members), messenger_(messenger), names_(names) {}

  const Membership& members() const { return members_; }
  Messenger& messenger() const { return messenger_; }
  NameService& names() const { return names_; }

  /// From now on the part hears of losses and of the stop, and adds to the stats. It must pass the
  /// number that this returns to `remove` before it is gone.
  uint64_t add(const std::shared_ptr<Part>& part);
  void remove(uint64_t number);

  void on_leaving() const;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void add_stats(Stats& stats) const override;

 private:
  std::vector<std::shared_ptr<Part>> parts() const;

  const Membership& members_;
  Messenger& messenger_;
  NameService& names_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<Part>> parts_;
  uint64_t added_ = 0;
};

}  // namespace tensorcall::detail
