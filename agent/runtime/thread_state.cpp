#include <algorithm>
#include <atomic>
#include <ctime>

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <tensorcall/agent/runtime/thread_state.h>
#include <tensorcall/wire/fence.h>

namespace tensorcall::detail {
namespace {

// libtorch does not announce a new thread count, and asking for it empties oneDNN's caches of the
// asking thread. So a pool thread asks when a change was noticed, and otherwise only this often.
constexpr std::chrono::milliseconds kThreadCountInterval{100};

constinit std::atomic<uint64_t> thread_count_changes = 0;

/// A clock that ticks every few milliseconds, and is much cheaper to read than the steady one.
Duration coarse_time() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec / 1000);
}

int autocast_nesting() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

void set_autocast_nesting(int wanted) {
  for (int nesting = autocast_nesting(); nesting != wanted;) {
    nesting =
        nesting < wanted ? at::autocast::increment_nesting() : at::autocast::decrement_nesting();
  }
}

/// Unlike `setDevice`, this makes no CUDA context on a GPU that the worker does not use.
void select_device(c10::Device device) {
  if (const auto* runtime = c10::impl::getDeviceGuardImpl(device.type());
      runtime->getDevice() != device) {
    runtime->uncheckedSetDevice(device);
  }
}

void select_stream(c10::Stream stream) {
  if (current_stream(stream.device()) != stream) {
    const Fence left(stream.device());
    c10::impl::getDeviceGuardImpl(stream.device_type())->exchangeStream(stream);
    left.wait();
  }
}

/// Autocast's cache of cast weights is shared by the whole process and emptied only by hand. A
/// handler cannot know when a weight has changed, and a cast that was cached with gradients off
/// would cut the weight out of later graphs.
ThreadState state_without_cast_cache() {
  at::autocast::set_autocast_cache_enabled(false);
  return ThreadState();
}

/// The settings that a task can leave changed. Reading them takes a fifth of the time of putting a
/// whole snapshot back. Python's dispatch modes and functorch's transforms show in the dispatch
/// keys.
std::array<uint64_t, 4> fingerprint_of_thread() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  uint64_t dtypes = static_cast<uint64_t>(at::autocast::get_autocast_dtype(c10::kCPU));
  for (const c10::Device device : devices_in_use()) {
    dtypes = 61 * dtypes + static_cast<uint64_t>(at::autocast::get_autocast_dtype(device.type()));
  }
  uint64_t flags = 0;
  for (const bool flag :
       {autograd.get_inference_mode(), autograd.get_fw_grad_mode(),
        autograd.get_multithreading_enabled(), autograd.get_view_replay_enabled(),
        at::autocast::is_autocast_cache_enabled(), autocast_nesting() != 0,
        at::SavedTensorDefaultHooks::is_enabled(),
        at::SavedTensorDefaultHooks::get_hooks().has_value(), at::isRecordFunctionEnabled(),
        at::hasThreadLocalCallbacks(), c10::ThreadLocalDebugInfo::current() != nullptr,
        at::impl::torch_function_mode_enabled(),
        at::functionalization::impl::getFunctionalizationReapplyViewsTLS()}) {
    flags = 2 * flags + (flag ? 1 : 0);
  }
  return {keys.included_.raw_repr(), keys.excluded_.raw_repr(), dtypes, flags};
}

}  // namespace

Modes Modes::current() {
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  Modes modes{autograd.get_grad_mode(), autograd.get_inference_mode()};
  if (!c10::impl::tls_is_dispatch_keyset_excluded(c10::autocast_dispatch_keyset)) {
    for (int type = 0; type < c10::COMPILE_TIME_MAX_DEVICE_TYPES; ++type) {
      if (const auto device = static_cast<c10::DeviceType>(type);
          at::autocast::is_autocast_available(device) &&
          at::autocast::is_autocast_enabled(device)) {
        modes.autocast.push_back({device, at::autocast::get_autocast_dtype(device)});
      }
    }
  }
  return modes;
}

void Modes::enter() const {
  if (inference) {
    // libtorch has only a guard for this mode, so what the guard sets is set again after it.
    auto [autograd, keys] = [] {
      const c10::InferenceMode guard;
      return std::pair(c10::AutogradState::get_tls_state(),
                       c10::impl::tls_local_dispatch_key_set());
    }();
    c10::AutogradState::set_tls_state(std::move(autograd));
    c10::impl::_force_tls_local_dispatch_key_set(keys);
  }
  c10::GradMode::set_enabled(grad);
  for (const auto& [device, dtype] : autocast) {
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, dtype);
  }
}

struct ThreadState::Snapshot {
  at::ThreadLocalState libtorch;
  // libtorch's own snapshot lacks the rest.
  bool caches_casts = at::autocast::is_autocast_cache_enabled();
  int autocast_depth = autocast_nesting();
  std::vector<c10::Stream> streams;
  std::vector<c10::Device> current_devices;
};

ThreadState::ThreadState(Streams streams) {
  const auto snapshot = std::make_shared<Snapshot>();
  if (streams == Streams::Included) {
    for (const c10::Device device : devices_in_use()) {
      snapshot->streams.push_back(current_stream(device));
      snapshot->current_devices.push_back(
          c10::impl::getDeviceGuardImpl(device.type())->getDevice());
    }
  }
  snapshot_ = snapshot;
}

void ThreadState::install() const {
  at::ThreadLocalState::setThreadLocalState(snapshot_->libtorch);
  at::autocast::set_autocast_cache_enabled(snapshot_->caches_casts);
  set_autocast_nesting(snapshot_->autocast_depth);
  std::ranges::for_each(snapshot_->streams, &select_stream);
  std::ranges::for_each(snapshot_->current_devices, &select_device);
}

TaskThreadState::TaskThreadState()
    : clean_(state_without_cast_cache()), clean_fingerprint_(fingerprint_of_thread()) {}

void TaskThreadState::before_task() {
  const uint64_t changes = thread_count_changes.load(std::memory_order_acquire);
  if (const Duration now = coarse_time();
      changes != thread_count_changes_ || now >= next_thread_count_check_) {
    thread_count_changes_ = changes;
    next_thread_count_check_ = now + kThreadCountInterval;
    at::init_num_threads();
  }
}

void TaskThreadState::after_task() {
  note_thread_count();
  c10::GradMode::set_enabled(true);
  if (fingerprint_of_thread() != clean_fingerprint_) {
    clean_.install();
    clean_fingerprint_ = fingerprint_of_thread();  // Another device may have come into use.
  }
  return_to_default_streams();
  try {
    for (const c10::Device device : devices_in_use()) {
      select_device({device.type(), 0});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next use meets it again.
  }
}

void note_thread_count() {
  thread_local int noted = 0;
  if (const int count = at::get_num_threads(); std::exchange(noted, count) != count) {
    // Threads that only catch up with the last change must not each announce it again.
    static constinit std::atomic<int> announced = 0;
    if (announced.exchange(count) != count) {
      ++thread_count_changes;
    }
  }
}

}  // namespace tensorcall::detail
