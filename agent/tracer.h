#pragma once

#include <atomic>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <string>
#include <thread>

#include <tensorcall/agent/membership.h>
#include <tensorcall/agent/trace_format.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// Makes the folder if need be. Throws a UsageError unless files can be written there.
void prepare_trace_folder(const std::string& folder);

/// Records a worker's events in a file. Only its own thread writes, so a slow disk holds up no
/// call.
///
/// Any thread may record, under any lock. `mutex_` guards all but the file, which is the thread's.
class Tracer {
 public:
  Tracer(const std::string& folder, const std::string& job, const Membership& members);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  void record(TraceKind kind, Clock::time_point time, Rank peer, uint64_t id, uint64_t amount = 0,
              std::string_view name = {});
  /// These see every message to and from a peer, and record those that count as transfers.
  void on_send(Rank to, Message& message);
  void on_receive(Rank from, const Message& message);
  /// Writes what is left. Later events are dropped.
  void close();

 private:
  void record_transfer(TraceKind kind, Rank peer, const Message& message);
  void write_until_closed();

  const std::string worker_;
  const std::string path_;
  std::ofstream file_;
  std::atomic<uint64_t> pass_messages_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  Writer unwritten_;
  uint64_t dropped_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace tensorcall::detail
