#include <atomic>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include <c10/util/thread_name.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/log.h>
#include <tensorcall/base/time.h>

namespace tensorcall {
namespace detail {
namespace {

constexpr size_t kMostQueuedRecords = 4096;
constexpr std::chrono::seconds kLongestLogFlush{1};

std::atomic<LogLevel> least_level = LogLevel::Warning;
thread_local bool is_in_sink = false;

/// A forked child keeps the sink, so it is used only under `lock_out_fork`. It is never destroyed.
std::shared_ptr<const LogSink>& current_sink() {
  static auto& sink = *new std::shared_ptr<const LogSink>;
  return sink;
}

void print(const LogRecord& record) {
  const char* label = record.level == LogLevel::Debug  ? "debug: "
                      : record.level == LogLevel::Info ? "info: "
                                                       : "";
  std::cerr << "[tensorcall " + record.worker + "] " + label + record.text + "\n";
}

/// Carries records to the user's sink on a thread that lives while there are any, since threads
/// that log must not block. Any thread may call any method. `mutex_` guards all.
class LogQueue {
 public:
  /// The records that wait at a fork are the parent's to deliver, so a child starts with none.
  static LogQueue& instance() { return process_local<LogQueue>(); }

  void post(LogRecord record) {
    Lock lock(mutex_);
    auto sink = [] {
      const auto no_fork = lock_out_fork();
      return current_sink();
    }();
    if (!sink) {
      lock.unlock();
      print(record);
    } else if (queue_.size() >= kMostQueuedRecords) {
      ++queue_.back().dropped_after;
    } else if (start_thread()) {
      queue_.push_back({std::move(record), std::move(sink)});
      ++posted_;
    } else {
      print(record);
    }
  }

  void replace_sink(LogSink sink) {
    auto other = sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr;
    Lock lock(mutex_);
    {
      const auto no_fork = lock_out_fork();
      current_sink().swap(other);
    }
    if (!is_in_sink) {
      progress_.wait(lock, [this, goal = posted_] { return delivered_ >= goal; });
    }
  }

  void flush() {
    if (Lock lock(mutex_); !is_in_sink) {
      progress_.wait_for(lock, kLongestLogFlush,
                         [this, goal = posted_] { return delivered_ >= goal; });
    }
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Delivery {
    LogRecord record;
    std::shared_ptr<const LogSink> sink;
    uint64_t dropped_after = 0;
  };

  bool start_thread() try {
    if (!running_) {
      std::thread([this] { run(); }).detach();
      running_ = true;
    }
    return true;
  } catch (const std::system_error&) {
    return false;
  }

  void run() {
    c10::setThreadName("tensorcall-log");
    is_in_sink = true;
    Lock lock(mutex_);
    while (!queue_.empty()) {
      Delivery next = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      deliver(*next.sink, next.record);
      if (next.dropped_after != 0) {
        deliver(*next.sink, {LogLevel::Warning, next.record.worker,
                             "the log's sink is too slow, so " +
                                 std::to_string(next.dropped_after) + " lines were dropped"});
      }
      next.sink.reset();  // Its destructor is the user's code too.
      lock.lock();
      ++delivered_;
      progress_.notify_all();
    }
    running_ = false;
  }

  static void deliver(const LogSink& sink, const LogRecord& record) {
    try {
      sink(record);
    } catch (...) {
      const std::string cause = printable(Failure::thrown(std::current_exception()).message);
      print({record.level, record.worker, record.text + " (the log's sink threw: " + cause + ")"});
    }
  }

  std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Delivery> queue_;
  uint64_t posted_ = 0;
  uint64_t delivered_ = 0;
  bool running_ = false;
};

void log_at(LogLevel level, const std::string& worker, const std::string& text) {
  if (level >= least_level) {
    LogQueue::instance().post({level, worker, printable(text)});
  }
}

}  // namespace

void log_warning(const std::string& worker, const std::string& text) {
  log_at(LogLevel::Warning, worker, text);
}

void log_info(const std::string& worker, const std::string& text) {
  log_at(LogLevel::Info, worker, text);
}

void log_debug(const std::string& worker, const std::string& text) {
  log_at(LogLevel::Debug, worker, text);
}

void flush_log() {
  LogQueue::instance().flush();
}

}  // namespace detail

void set_log_level(LogLevel level) {
  detail::least_level = level;
}

void set_log_sink(LogSink sink) {
  detail::LogQueue::instance().replace_sink(std::move(sink));
}

}  // namespace tensorcall
