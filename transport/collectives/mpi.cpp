// A c10d backend over MPI, with the collectives that data-parallel training needs.

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mpi.h>
#include <mutex>
#include <thread>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/transport/collectives/collectives.h>

namespace tensorcall::detail {
namespace {

/// MPI counts in `int`, so a tensor goes in pieces of at most this many elements.
constexpr int64_t kLongestPiece = int64_t{1} << 26U;
/// MPI moves data only while it is polled. After this long, a peer is taken to be busy elsewhere.
constexpr auto kEagerPolling = std::chrono::milliseconds(50);
constexpr auto kPollingPause = std::chrono::microseconds(100);

/// Set when a collective was left unfinished. MPI cannot cancel one.
std::atomic<bool> mpi_is_stuck = false;

void check(int code) {
  if (code != MPI_SUCCESS) {
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    throw Error("MPI failed: " + text.substr(0, length));
  }
}

/// A forked child must neither use nor finalize its parent's MPI.
const uint64_t kMpiForkDepth = fork_depth();

bool mpi_is_usable() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized == 0 && !mpi_is_stuck && fork_depth() == kMpiForkDepth;
}

/// Finalizing waits for the other ranks, which may be waiting for this one. So a process that has
/// failed just exits, and mpirun ends the job.
void finalize_mpi(int exit_status, void* /*unused*/) {
  if (exit_status == 0 && mpi_is_usable()) {
    MPI_Finalize();
  }
}

void initialize_mpi() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!mpi_is_usable()) {
    throw UsageError("MPI has been finalized, or has failed, and a process cannot start it again");
  }
  int initialized = 0;
  int threading = 0;
  check(MPI_Initialized(&initialized));
  if (initialized == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading));
#ifdef __GLIBC__
    ::on_exit(finalize_mpi, nullptr);
#else
    std::atexit([] { finalize_mpi(0, nullptr); });
#endif
  }
  check(MPI_Query_thread(&threading));
  if (threading < MPI_THREAD_MULTIPLE) {
    throw UsageError("collectives over MPI need it to be initialized with MPI_THREAD_MULTIPLE");
  }
}

/// The dtype that a tensor is reduced in, and MPI's name for it.
std::pair<at::ScalarType, MPI_Datatype> reduction_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
      return {at::kFloat, MPI_FLOAT};
    case at::kDouble:
      return {dtype, MPI_DOUBLE};
    case at::kByte:
    case at::kChar:
    case at::kShort:
    case at::kInt:
    case at::kLong:
      return {at::kLong, MPI_INT64_T};
    default:
      throw UsageError(c10::str("the MPI group cannot reduce tensors of dtype ", dtype));
  }
}

MPI_Op reduction_of(const c10d::ReduceOp& operation) {
  switch (operation.op_) {
    case c10d::ReduceOp::SUM:
      return MPI_SUM;
    case c10d::ReduceOp::PRODUCT:
      return MPI_PROD;
    case c10d::ReduceOp::MIN:
      return MPI_MIN;
    case c10d::ReduceOp::MAX:
      return MPI_MAX;
    default:
      throw UsageError("the MPI group reduces only by SUM, PRODUCT, MIN and MAX");
  }
}

at::Tensor checked(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided) {
    throw UsageError("the MPI group takes only dense CPU tensors");
  }
  return tensor;
}

at::Tensor only_tensor(const std::vector<at::Tensor>& tensors) {
  if (tensors.size() != 1) {
    throw UsageError("a collective of the MPI group takes one tensor from each rank");
  }
  return checked(tensors[0]).detach();
}

at::Tensor flattened(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1});
}

class MpiWork final : public c10d::Work {
 public:
  MpiWork(int rank, c10d::OpType type, std::vector<at::Tensor> outputs, std::function<void()> body)
      : Work(rank, type), outputs_(std::move(outputs)), body_(std::move(body)) {}

  std::vector<at::Tensor> result() override { return outputs_; }

  /// Fails with `earlier_failure`, if there is one. Returns the failure.
  std::exception_ptr run(std::exception_ptr earlier_failure) {
    try {
      if (!earlier_failure) {
        std::exchange(body_, nullptr)();
      }
    } catch (...) {
      earlier_failure = std::current_exception();
    }
    finish(earlier_failure);
    return earlier_failure;
  }

 private:
  std::vector<at::Tensor> outputs_;
  std::function<void()> body_;
};

/// Any thread may start a collective. They run in that order on the group's own thread, so they
/// overlap with the caller's work. `mutex_` guards the queue.
class MpiGroup final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  MpiGroup(MPI_Comm communicator, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), communicator_(communicator), timeout_(timeout) {
    thread_ = std::thread([this] { serve(); });
  }
  MpiGroup(const MpiGroup&) = delete;
  MpiGroup& operator=(const MpiGroup&) = delete;

  ~MpiGroup() override {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    changed_.notify_one();
    thread_.join();
    if (mpi_is_usable()) {
      MPI_Comm_free(&communicator_);
    }
  }

  // NOLINTNEXTLINE(readability-const-return-type): it is c10d's.
  const std::string getBackendName() const override { return "mpi"; }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    const at::Tensor tensor = only_tensor(tensors);
    const auto type = reduction_type(tensor.scalar_type());
    MPI_Op operation = reduction_of(options.reduceOp);
    return enqueue(c10d::OpType::ALLREDUCE, tensors, [=, this] {
      const at::Tensor dense = tensor.to(type.first).contiguous();
      in_pieces(flattened(dense), [&](void* data, int count, MPI_Request* request) {
        return MPI_Iallreduce(MPI_IN_PLACE, data, count, type.second, operation, communicator_,
                              request);
      });
      tensor.copy_(dense);
    });
  }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override {
    const at::Tensor tensor = only_tensor(tensors);
    if (options.rootRank < 0 || options.rootRank >= size_) {
      throw UsageError(c10::str("a group of ", size_, " has no rank ", options.rootRank));
    }
    const auto root = static_cast<int>(options.rootRank);
    return enqueue(c10d::OpType::BROADCAST, tensors, [=, this] {
      const at::Tensor dense = tensor.contiguous();
      in_pieces(flattened(dense).view(at::kByte), [&](void* data, int count, MPI_Request* request) {
        return MPI_Ibcast(data, count, MPI_BYTE, root, communicator_, request);
      });
      tensor.copy_(dense);
    });
  }

  WorkPtr allgather(std::vector<std::vector<at::Tensor>>& outputs, std::vector<at::Tensor>& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    const at::Tensor input = only_tensor(inputs);
    const auto fits = [&](const at::Tensor& output) {
      return checked(output).sizes() == input.sizes() && output.dtype() == input.dtype();
    };
    if (outputs.size() != 1 || std::ssize(outputs[0]) != size_ ||
        !std::ranges::all_of(outputs[0], fits)) {
      throw UsageError("allgather needs one output for each rank, of the input's shape and dtype");
    }
    return enqueue(c10d::OpType::ALLGATHER, outputs[0], [input, rooms = outputs[0], this] {
      std::vector<at::Tensor> pieces;
      for (const at::Tensor& piece :
           flattened(input.contiguous()).view(at::kByte).split(kLongestPiece)) {
        const at::Tensor all = pieces.emplace_back(at::empty({size_, piece.numel()}, at::kByte));
        all[rank_].copy_(piece);
        complete(all, [&](MPI_Request* request) {
          return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all.data_ptr(),
                                static_cast<int>(piece.numel()), MPI_BYTE, communicator_, request);
        });
      }
      const at::Tensor rows = flattened(at::cat(pieces, 1)).view(input.scalar_type());
      for (int rank = 0; rank < size_; ++rank) {
        rooms[rank].detach().copy_(rows.view({size_, input.numel()})[rank].view(input.sizes()));
      }
    });
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    return enqueue(c10d::OpType::BARRIER, {}, [this] {
      complete({}, [&](MPI_Request* request) { return MPI_Ibarrier(communicator_, request); });
    });
  }

 private:
  WorkPtr enqueue(c10d::OpType type, std::vector<at::Tensor> outputs, std::function<void()> body) {
    auto work = c10::make_intrusive<MpiWork>(rank_, type, std::move(outputs), std::move(body));
    const std::scoped_lock lock(mutex_);
    queue_.push_back(work);
    changed_.notify_one();
    return work;
  }

  void serve() {
    // It lets this thread write to inference tensors too.
    const c10::InferenceMode no_graph;
    // After one failure the ranks no longer agree on which collective comes next.
    std::exception_ptr failure;
    while (const auto work = next_work()) {
      failure = work->run(failure);
    }
  }

  c10::intrusive_ptr<MpiWork> next_work() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) {
      return {};
    }
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  void in_pieces(const at::Tensor& flat,
                 const std::function<int(void*, int, MPI_Request*)>& start) {
    for (const at::Tensor& piece : flat.split(kLongestPiece)) {
      complete(piece, [&](MPI_Request* request) {
        return start(piece.data_ptr(), static_cast<int>(piece.numel()), request);
      });
    }
  }

  /// Runs one operation on `memory`. A blocking call would be simpler, but could not time out.
  void complete(const at::Tensor& memory, const std::function<int(MPI_Request*)>& start) try {
    const auto began = Clock::now();
    MPI_Request request = MPI_REQUEST_NULL;
    check(start(&request));
    for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;) {
      const auto waited = Clock::now() - began;
      if (std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout_.load()) {
        throw TimeoutError("an MPI collective timed out after " + to_text(timeout_.load()));
      }
      if (waited < kEagerPolling) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kPollingPause);
      }
    }
  } catch (...) {
    mpi_is_stuck = true;
    at::Tensor(memory).unsafeReleaseTensorImpl();  // Never freed: MPI may yet write to it.
    throw;
  }

  MPI_Comm communicator_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<c10::intrusive_ptr<MpiWork>> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace
}  // namespace tensorcall::detail

void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                           c10::intrusive_ptr<c10d::Backend>& group) {
  using tensorcall::detail::check;
  tensorcall::detail::initialize_mpi();
  MPI_Comm communicator = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &communicator));
  check(MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN));
  check(MPI_Comm_rank(communicator, &rank));
  check(MPI_Comm_size(communicator, &size));
  group =
      c10::make_intrusive<tensorcall::detail::MpiGroup>(communicator, rank, size, request.timeout);
}
