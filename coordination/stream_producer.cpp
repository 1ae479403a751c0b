#include <map>

#include <c10/core/GradMode.h>

#include <tensorcall/agent/calls/call_name.h>
#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/coordination/stream.h>
#include <tensorcall/coordination/stream_producer.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

// A batch is full at either of these.
constexpr size_t kBatchValues = 256;
constexpr uint64_t kBatchBytes = uint64_t{1} << 20U;
/// A source gives up its thread, and its object's turn, at its first value after this long.
constexpr std::chrono::microseconds kTimeSlice{200};

/// The value to which the reader has a reference.
class ServedStream {
 public:
  explicit ServedStream(std::shared_ptr<StreamProducer> served) : producer(std::move(served)) {}
  ServedStream(const ServedStream&) = delete;
  ServedStream& operator=(const ServedStream&) = delete;
  ~ServedStream() { producer->cancel(); }

  const std::shared_ptr<StreamProducer> producer;
};

const FunctionInfo& any_pull() {
  static const auto& info = *new FunctionInfo("next of a stream");
  return info;
}

/// Returns at least as many bytes as the item takes in a message, or a whole batch's.
uint64_t weight_of(const Bundle& item) {
  constexpr uint64_t kOverhead = 16;
  uint64_t bytes = item.body.size() + kOverhead * (1 + item.references.size());
  for (const at::Tensor& tensor : item.tensors) {
    if (tensor.defined()) {
      bytes += tensor.layout() == at::kStrided && !tensor.is_nested()
                   ? tensor.nbytes() + kOverhead * (2 + tensor.dim())
                   : kBatchBytes;
    }
  }
  return bytes;
}

/// Returns true only if the item can be sent wherever the other can.
bool is_as_sendable_as(const Bundle& item, const Bundle& other) {
  const auto has_a_like = [&](const at::Tensor& tensor) {
    return !tensor.defined() || std::ranges::any_of(other.tensors, [&](const at::Tensor& one) {
      return one.defined() && one.key_set() == tensor.key_set() && one.device() == tensor.device();
    });
  };
  return std::ranges::all_of(item.tensors, has_a_like) &&
         std::ranges::all_of(item.references, &is_confirmed);
}

struct PullMethods {
  std::mutex mutex;
  std::map<std::string, FunctionInfo> by_stream;
};

}  // namespace

const FunctionInfo& pull_method(const FunctionInfo& stream) {
  auto& methods = process_local<PullMethods>();
  const std::scoped_lock lock(methods.mutex);
  const auto [method, is_new] = methods.by_stream.try_emplace(stream.name, any_pull());
  if (is_new) {
    method->second.name = "next of " + stream.name;
  }
  return method->second;
}

bool is_end_of_stream(const Bundle& item) {
  return item.body.starts_with('\0');
}

Value serve_stream(StreamHandle stream, std::shared_ptr<void> arguments) {
  std::shared_ptr<StreamSource> source = std::move(stream).release();
  source->keep(std::move(arguments));
  source->keep(object_of_this_call().object);
  const auto producer = std::make_shared<StreamProducer>(std::move(source));
  Value served = make_value<ServedStream>(producer);
  producer->start();
  return served;
}

void StreamProducer::add_to(Registry& registry) {
  registry.insert(any_pull(), Handler::Kind::ConcurrentMethod, &typeid(ServedStream),
                  [](void* object, Reader& in) {
                    in.finish();
                    return static_cast<ServedStream*>(object)->producer->pull();
                  });
}

StreamProducer::StreamProducer(std::shared_ptr<StreamSource> source)
    : scope_(current_scope()),
      pull_method_(pull_method(function_of_this_call())),
      records_gradients_(c10::GradMode::is_enabled()),
      limits_(scope_.agent->coordinator().messenger().limits()),
      batch_bytes_(std::min(kBatchBytes, limits_.max_message_bytes / 2)),
      sink_(
          [this](Value value) { return store(std::move(value)) && Clock::now() < end_of_slice_; }),
      source_(std::move(source)) {}

void StreamProducer::start() {
  number_ = scope_.agent->coordinator().add(shared_from_this());
  schedule(&StreamProducer::produce, scope_);
}

void StreamProducer::cancel() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_cancelled_, true)) {
    return;
  }
  lock.unlock();
  scope_.agent->coordinator().remove(number_);
  store_error(std::make_exception_ptr(CancelledError("the stream was cancelled")));
  scope_.cancellation->cancel();
  CallScope scope = scope_;
  scope.cancellation.reset();  // The destructors may have calls to make.
  schedule(&StreamProducer::close_source, std::move(scope));
}

void StreamProducer::schedule(void (StreamProducer::*step)(), CallScope scope) {
  Task task = [self = shared_from_this(), step] { (*self.*step)(); };
  if (const std::shared_ptr<Turns> object = scope.object) {
    object->continue_in_turn(std::move(scope), progress_, std::move(task));
    return;
  }
  scope_.agent->pool().submit(
      [scope = std::move(scope), task = std::move(task)]() mutable {
        const ScopeGuard guard(std::move(scope));
        task();
      },
      {scope_.caller, TaskKind::Awaited});
}

void StreamProducer::close_source() {
  std::unique_lock lock(mutex_);
  const auto source = std::move(source_);
  const auto unread = std::exchange(items_, {});
  bytes_ = 0;
  lock.unlock();
  source->close();
}

void StreamProducer::produce() try {
  std::unique_lock lock(mutex_);
  const auto source = has_ended_ ? nullptr : source_;
  lock.unlock();
  if (!source) {
    return;
  }
  const WaitNode::Working working(progress_.get());
  end_of_slice_ = Clock::now() + kTimeSlice;
  const FuturePtr next = source->next(&sink_);
  progress_->set_awaited(next);
  next->on_done([self = shared_from_this(), next] {
    self->scope_.agent->run_user_code([self, next] { self->on_pause(*next); });
  });
} catch (...) {
  store_error(std::current_exception());
}

void StreamProducer::on_pause(FutureState& next) {
  try {
    if (const Value& value = next.value(); value.object) {
      store(value);
    }
  } catch (...) {
    store_error(std::current_exception());
  }
  std::unique_lock lock(mutex_);
  is_running_ = wants_values();
  if (is_running_) {
    lock.unlock();
    schedule(&StreamProducer::produce, scope_);
  }
}

bool StreamProducer::store(Value value) try {
  const c10::AutoGradMode as_in_the_call(records_gradients_);
  Bundle item = make_bundle([&](Writer& out) { value.type->encode(out, value.object.get()); },
                            /*first_reference=*/0, limits_);
  value = {};  // What only the value held need not be copied.
  for (at::Tensor& tensor : item.tensors) {
    if (tensor.defined() && !is_exclusive(tensor)) {
      tensor = tensor.clone();
    }
  }

  std::unique_lock lock(mutex_);
  if (has_ended_) {
    return false;
  }
  fence_.wait();  // The source may have moved to another stream of the device.
  fence_ = Fence::everywhere();
  has_ended_ = is_end_of_stream(item);
  bytes_ += weight_of(item);
  items_.push_back(std::move(item));
  const bool wants_more = waiting_pull_ ? !has_ended_ : wants_values();
  answer(lock);
  return wants_more;
} catch (...) {
  store_error(std::current_exception());
  return false;
}

void StreamProducer::store_error(std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  if (!error_) {
    std::swap(error_, error);
  }
  has_ended_ = true;
  answer(lock);
}

Outcome StreamProducer::pull() {
  name_this_call(pull_method_);
  const auto reply = std::make_shared<FutureState>();
  reply->set_awaited(progress_);
  std::unique_lock lock(mutex_);
  if (waiting_pull_) {
    throw ProtocolError("the stream has another pull already");
  }
  waiting_pull_ = reply;
  answer(lock);

  lock.lock();
  const bool resumes = wants_values() && !std::exchange(is_running_, true);
  lock.unlock();
  if (resumes) {
    schedule(&StreamProducer::produce, scope_);
  }
  // A pull that waits must not keep the stream from hearing that its reader has dropped it.
  return {.value = {}, .deferred = reply, .needs_object = false};
}

void StreamProducer::answer(std::unique_lock<std::mutex>& lock) {
  if (!waiting_pull_ || (items_.empty() && !error_)) {
    lock.unlock();
    return;
  }
  const FuturePtr reply = std::move(waiting_pull_);
  Batch batch = take_batch();
  const std::exception_ptr error = error_;
  fence_.wait();
  lock.unlock();
  if (batch.items.empty()) {
    reply->set_error(error);
  } else {
    reply->set_value(make_value<Batch>(std::move(batch)));
  }
}

bool StreamProducer::wants_values() const {
  return !has_ended_ && items_.size() < kBatchValues && (items_.empty() || bytes_ < batch_bytes_);
}

// A value that might not be sendable starts a batch, so its error comes after the values before it.
Batch StreamProducer::take_batch() {
  Batch batch;
  batch.items.reserve(items_.size());
  uint64_t bytes = 0;
  size_t tensors = 0;
  for (; !items_.empty(); items_.pop_front()) {
    const Bundle& item = items_.front();
    const uint64_t weight = weight_of(item);
    bytes += weight;
    tensors += item.tensors.size();
    if (!batch.items.empty() && (bytes > batch_bytes_ || tensors > limits_.max_tensors ||
                                 !is_as_sendable_as(item, batch.items.front()))) {
      break;
    }
    bytes_ -= weight;
    batch.items.push_back(std::move(items_.front()));
  }
  return batch;
}

void StreamProducer::add_stats(Stats& stats) const {
  ++stats.open_streams;
}

}  // namespace tensorcall::detail
