#pragma once

#include <atomic>
#include <memory>
#include <string>

#include <tensorcall/agent/runtime/spinner.h>
#include <tensorcall/agent/runtime/thread_pool.h>
#include <tensorcall/agent/runtime/timers.h>
#include <tensorcall/agent/runtime/trace_sink.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/fork_guard.h>

namespace tensorcall::detail {

class Client;
class Contexts;
class Coordinator;
class References;

struct RuntimeConfig {
  std::string name;
  int num_worker_threads = 0;
  int max_threads = 0;
  Duration rpc_timeout = {};
};

/// The threads of one agent, and whether it still runs. Futures, references and scopes share it, so
/// it can outlive the agent's stop. Any thread may call any method.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  virtual ~Runtime() = default;

  /// Returns the oldest agent of this process that runs. Throws a UsageError if there is none.
  static std::shared_ptr<Runtime> oldest();

  // A user's thread knows only its agent, so the public handles enter the library through these.
  // The library's own parts do not: each is given what it uses when it is constructed.
  virtual Client& client() = 0;
  virtual References& references() = 0;
  virtual Contexts& contexts() = 0;
  virtual Coordinator& coordinator() = 0;
  /// Returns whether the call was still pending.
  virtual bool cancel_call(uint64_t id) = 0;

  /// An exiting process calls this. The agent receives nothing more and starts no more work, but
  /// fails no wait, since that would set a user's code going.
  virtual void freeze() = 0;

  const std::string& name() const { return name_; }
  bool stopped() const { return stopped_; }
  /// Throws a UsageError if the agent has stopped, or is a forked child's copy.
  void check_running() const;
  const ForkGuard& fork_guard() const { return fork_guard_; }

  /// The timeout of calls that have none of their own.
  Duration rpc_timeout() const { return rpc_timeout_; }
  void set_rpc_timeout(Duration timeout);

  ThreadPool& pool() { return pool_; }
  Timers& timers() { return timers_; }
  /// Runs a user's code on this thread, or on the pool if this thread receives or runs timers.
  void run_user_code(Task task);
  Spinner& caller_spinner() { return caller_spinner_; }
  Spinner& pool_spinner() { return pool_spinner_; }

  /// Returns null unless a trace is being recorded.
  TraceSink* tracer() const { return tracer_; }

 protected:
  /// `must_hold` is that of the TaskQueue.
  Runtime(RuntimeConfig config, Transport& transport, std::function<bool(Rank)> must_hold);

  /// Adds the agent to those that `oldest` chooses from, and that are frozen at exit.
  void mark_started();
  /// Returns false if the agent had stopped already.
  bool mark_stopped();

  TraceSink* tracer_ = nullptr;
  /// Forks are counted for as long as the agent has threads.
  ForkRule counts_forks_ = run_in_children([] { ++fork_generation; });

 private:
  const ForkGuard fork_guard_;
  const std::string name_;
  std::atomic<Duration> rpc_timeout_;
  std::atomic<bool> stopped_ = false;
  Spinner caller_spinner_;
  Spinner pool_spinner_;
  ThreadPool pool_;
  Timers timers_;
};

/// While this lives, this thread must not run a user's code, which could block.
class NoUserCode {
 public:
  explicit NoUserCode(Runtime& agent);
  NoUserCode(const NoUserCode&) = delete;
  NoUserCode& operator=(const NoUserCode&) = delete;
  ~NoUserCode();

  /// Returns the agent for which this thread is under that ban, or null.
  static Runtime* agent();

 private:
  Runtime* outer_;
};

}  // namespace tensorcall::detail
