#include <c10/util/thread_name.h>

#include <tensorcall/agent/group/store_keeper.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/base/log.h>

namespace tensorcall::detail {
namespace {

// Shorter than a process takes to start. A lost worker that is only frozen frees the port at any
// time.
constexpr std::chrono::milliseconds kStoreWatchInterval{100};

}  // namespace

void StoreKeeper::start() {
  const std::scoped_lock lock(stopping_, mutex_);
  if (!stopped_) {
    thread_ = std::thread([this] { run(); });
  }
}

void StoreKeeper::stop() {
  const std::scoped_lock one_at_a_time(stopping_);
  std::unique_lock lock(mutex_);
  stopped_ = true;
  const auto suspicions = std::exchange(suspicions_, {});
  lock.unlock();
  changed_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
  directory_->close();
  for (const FuturePtr& suspicion : suspicions) {
    suspicion->set_value({});
  }
}

void StoreKeeper::add_member(const Listing& listing) {
  const std::scoped_lock lock(mutex_);
  newcomers_.push_back(listing);
  changed_.notify_one();
}

void StoreKeeper::remove_member(Rank id) {
  const std::scoped_lock lock(mutex_);
  gone_.push_back(id);
}

FuturePtr StoreKeeper::suspect_vacancy() {
  auto checked = std::make_shared<FutureState>();
  if (const std::scoped_lock lock(mutex_); !stopped_) {
    suspicions_.push_back(checked);
    changed_.notify_one();
    return checked;
  }
  checked->set_value({});
  return checked;
}

void StoreKeeper::run() {
  c10::setThreadName("tensorcall-keep");
  bool watching = false;
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const auto newcomers = std::exchange(newcomers_, {});
    const auto gone = std::exchange(gone_, {});
    const auto suspicions = std::exchange(suspicions_, {});
    lock.unlock();
    try {
      for (const Listing& listing : newcomers) {
        directory_->add(listing);
      }
      for (const Rank id : gone) {
        directory_->remove(id);
      }
      watching = watching || !suspicions.empty();
      watching = watching && directory_->take_over_if_vacant();
    } catch (const std::exception& error) {
      log_warning(directory_->config().name,
                  std::string("cannot serve the store: ") + error.what());
    }
    for (const FuturePtr& suspicion : suspicions) {
      suspicion->set_value({});
    }
    lock.lock();
    if (!stopped_ && newcomers_.empty() && suspicions_.empty()) {
      sleep_on(changed_, lock, watching ? Clock::now() + kStoreWatchInterval : kNoDeadline);
    }
  }
}

}  // namespace tensorcall::detail
