#include <atomic>
#include <filesystem>
#include <system_error>
#include <unistd.h>

#include <c10/util/thread_name.h>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/base/log.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// What a worker that is killed loses of its trace.
constexpr std::chrono::milliseconds kTraceWriteInterval{100};
constexpr std::chrono::seconds kLongestLastWrite{5};
constexpr uint64_t kWritesPerTick = 5;
constexpr size_t kMostUnwrittenBytes = size_t{64} << 20U;

template <class TimePoint>
int64_t nanoseconds_of(TimePoint time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

uint32_t number_of_this_thread() {
  static std::atomic<uint32_t> threads = 0;
  thread_local const uint32_t number = ++threads;
  return number;
}

std::string clock_identity() {
  const std::string boot = boot_id();
  std::error_code absent;
  return (boot.empty() ? network_identity() : boot) +
         std::filesystem::read_symlink("/proc/self/ns/time", absent).string();
}

std::string trace_path(const std::string& folder, const std::string& job,
                       const Membership& members) {
  return folder + "/" + job_label(job) + "-" + std::to_string(members.own_rank()) + "-" +
         members.self().name + std::string(kTraceExtension);
}

}  // namespace

void prepare_trace_folder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    throw UsageError("cannot write a trace into the folder " + printable(folder) + ": " +
                     error.message());
  }
}

Tracer::Tracer(const std::string& folder, const std::string& job, const Membership& members)
    : worker_(members.self().name),
      path_(trace_path(folder, job, members)),
      file_(path_, std::ios::binary) {
  const TraceHeader header{job,
                           members.dynamic(),
                           members.own_rank(),
                           members.self(),
                           clock_identity(),
                           nanoseconds_of(Clock::now()),
                           nanoseconds_of(std::chrono::system_clock::now())};
  if (!(file_ << kTraceMagic << pack(header) << std::flush)) {
    throw UsageError("cannot write the trace " + path_ + ": " +
                     std::generic_category().message(errno));
  }
  log_info(worker_, "records a trace in " + path_);
  std::packaged_task write([this] {
    write_until_closed();
    file_.close();
  });
  written_ = write.get_future();
  thread_ = std::thread(std::move(write));
}

Tracer::~Tracer() {
  close();
}

void Tracer::record(TraceKind kind, Clock::time_point time, Rank peer, uint64_t id, uint64_t amount,
                    std::string_view name) {
  const TraceEvent event{kind,   nanoseconds_of(time), number_of_this_thread(), peer, id,
                         amount, std::string(name)};
  const std::scoped_lock lock(mutex_);
  if (closed_ || unwritten_.message().body.size() >= kMostUnwrittenBytes) {
    ++dropped_;
  } else {
    unwritten_.write(event);
  }
}

bool Tracer::close() {
  if (!thread_.joinable()) {
    return !written_.valid();
  }
  record(TraceKind::Stop, Clock::now(), 0, 0, 0, {});
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  wake_.notify_one();
  if (written_.wait_for(kLongestLastWrite) == std::future_status::timeout) {
    log_warning(worker_, "gave up waiting for the end of the trace " + path_ + " to be written");
    thread_.detach();
    return false;
  }
  thread_.join();
  written_ = {};
  return true;
}

void Tracer::write_until_closed() {
  c10::setThreadName("tensorcall-rec");
  uint64_t writes = 0;
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    is_last = wake_.wait_for(lock, kTraceWriteInterval, [this] { return closed_; });
    Writer events = std::exchange(unwritten_, Writer());
    if (const uint64_t dropped = std::exchange(dropped_, 0); dropped != 0) {
      events.write(TraceEvent{.time = nanoseconds_of(Clock::now()), .amount = dropped});
    }
    lock.unlock();
    if (++writes % kWritesPerTick == 0) {
      events.write(TraceEvent{TraceKind::Tick, nanoseconds_of(Clock::now())});
    }
    if (!(file_ << events.message().body << std::flush)) {
      log_warning(worker_, "cannot write the trace " + path_ +
                               ", so it ends here: " + std::generic_category().message(errno));
      lock.lock();
      closed_ = true;
      return;
    }
  }
}

}  // namespace tensorcall::detail
