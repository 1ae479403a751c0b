#pragma once

#include <condition_variable>
#include <fstream>
#include <future>
#include <mutex>
#include <string>
#include <thread>

#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/telemetry/trace_format.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall::detail {

/// Makes the folder if need be. Throws a UsageError unless files can be written there.
void prepare_trace_folder(const std::string& folder);

/// Records a worker's events in a file. Only its own thread writes, so a slow disk holds up no
/// call.
///
/// Any thread may record, under any lock. `mutex_` guards all but the file, which is the thread's.
class Tracer final : public TraceSink {
 public:
  Tracer(const std::string& folder, const std::string& job, const Membership& members);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() override;

  void record(TraceKind kind, Clock::time_point time, Rank peer, uint64_t id, uint64_t amount,
              std::string_view name) override;
  /// Writes what is left. Later events are dropped. It gives up on a disk that does not answer, and
  /// then returns false: the thread still needs this object, which must never be destroyed.
  bool close();

 private:
  void write_until_closed();

  const std::string worker_;
  const std::string path_;
  std::ofstream file_;

  std::mutex mutex_;
  std::condition_variable wake_;
  Writer unwritten_;
  uint64_t dropped_ = 0;
  bool closed_ = false;
  std::future<void> written_;
  std::thread thread_;
};

}  // namespace tensorcall::detail
