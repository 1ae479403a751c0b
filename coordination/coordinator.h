#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <tensorcall/coordination/name_service.h>

namespace tensorcall::detail {

/// What the streams and queues of one worker have of it. They come and go, so this passes the
/// worker's events on to them.
///
/// Any thread may call any method. `mutex_` guards the table.
class Coordinator final : public Service {
 public:
  Coordinator(const Membership& members, Messenger& messenger, NameService& names)
      : members_(members), messenger_(messenger), names_(names) {}

  const Membership& members() const { return members_; }
  Messenger& messenger() const { return messenger_; }
  NameService& names() const { return names_; }

  /// From now on the part hears of losses and of the stop, and adds to the stats. It must pass the
  /// number that this returns to `remove` before it is gone.
  uint64_t add(const std::shared_ptr<Service>& part);
  void remove(uint64_t number);

  /// This member of a dynamic group is about to leave it, and will wait for the calls to it.
  void close_queues() const;

  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void add_stats(Stats& stats) const override;

 private:
  std::vector<std::shared_ptr<Service>> parts() const;

  const Membership& members_;
  Messenger& messenger_;
  NameService& names_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<Service>> parts_;
  uint64_t added_ = 0;
};

}  // namespace tensorcall::detail
