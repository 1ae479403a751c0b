#include <algorithm>
#include <exception>

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <tensorcall/wire/fence.h>
#include <tensorcall/wire/sparse_parts.h>

namespace tensorcall::detail {
namespace {

const c10::impl::DeviceGuardImplInterface& runtime_of(c10::Device device) {
  return *c10::impl::getDeviceGuardImpl(device.type());
}

}  // namespace

// Whatever touches an event does so with its device current. Otherwise c10 ends by selecting the
// thread's own device, and CUDA then makes a context on a GPU that this worker may never use.
struct Fence::State {
  struct Record {
    c10::Stream stream;
    c10::Event event;

    c10::Device device() const { return stream.device(); }
  };

  ~State() {
    for (Record& record : records) {
      try {
        const c10::DeviceGuard on_device(record.device());
        const c10::Event destroyed = std::move(record.event);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see Fence.
      }
    }
  }

  void record(c10::Device device) {
    if (std::ranges::find(records, device, &Record::device) == records.end()) {
      const c10::DeviceGuard on_device(device);
      const c10::Stream stream = current_stream(device);
      records.push_back({stream, c10::Event(device.type())});
      records.back().event.record(stream);
    }
  }

  std::vector<Record> records;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::exception_ptr error;
};

Fence::Fence(c10::ArrayRef<c10::Device> devices, c10::ArrayRef<c10::Storage> storages) noexcept {
  if (devices.empty() && storages.empty()) {
    return;
  }
  const auto state = std::make_shared<State>();
  state_ = state;
  try {
    for (const c10::Device device : devices) {
      state->record(device);
    }
    for (const c10::Storage& storage : storages) {
      state->record(storage.device());
      state->storages.push_back(storage.getWeakStorageImpl());
    }
  } catch (...) {
    state->error = std::current_exception();
  }
}

Fence Fence::after(const at::Tensor& tensor) {
  std::vector<c10::Storage> storages;
  add_device_storages(tensor, storages);
  return Fence({}, storages);
}

std::vector<c10::Device> Fence::devices() const {
  std::vector<c10::Device> devices;
  if (state_) {
    std::ranges::transform(state_->records, std::back_inserter(devices), &State::Record::device);
  }
  return devices;
}

void Fence::hold_back_current_streams() const noexcept try {
  for (const auto& [producer, event] : state_->records) {
    if (const c10::Stream consumer = current_stream(producer.device()); consumer != producer) {
      const c10::DeviceGuard on_device(consumer.device());
      event.block(consumer);
    }
  }
  for (const auto& weak : state_->storages) {
    if (const auto storage = weak.lock()) {
      const c10::Device device = storage->device();
      runtime_of(device).recordDataPtrOnStream(storage->data_ptr(), current_stream(device));
    }
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see the class.
}

bool Fence::passed() const {
  if (!state_) {
    return true;
  }
  if (state_->error) {
    std::rethrow_exception(state_->error);
  }
  return std::ranges::all_of(state_->records, &c10::Event::query, &State::Record::event);
}

void add_device_storages(const at::Tensor& tensor, std::vector<c10::Storage>& storages) {
  if (!tensor.defined() || !is_accelerator(tensor.device())) {
    return;
  }
  if (tensor.layout() != c10::kStrided) {
    for (const at::Tensor& part : parts_of_sparse(tensor)) {
      storages.push_back(part.storage());
    }
  } else if (tensor.has_storage() && !tensor._is_zerotensor()) {
    storages.push_back(tensor.storage());
  }
}

c10::Stream current_stream(c10::Device device) {
  return runtime_of(device).getStream(device);
}

std::vector<c10::Stream> side_streams(c10::ArrayRef<c10::Device> devices) {
  std::vector<c10::Stream> streams;
  for (const c10::Device device : devices) {
    if (std::ranges::find(streams, device, &c10::Stream::device) == streams.end()) {
      // libtorch hands its streams out in turn, and users seldom draw from this pool.
      streams.push_back(
          runtime_of(device).getStreamFromGlobalPool(device, /*isHighPriority=*/true));
    }
  }
  return streams;
}

void return_to_default_streams() noexcept try {
  for (const c10::Device device : devices_in_use()) {
    const auto& runtime = runtime_of(device);
    if (const c10::Stream home = runtime.getDefaultStream(device);
        runtime.getStream(device) != home) {
      const Fence left(device);
      runtime.exchangeStream(home);
      left.wait();
    }
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see Fence.
}

}  // namespace tensorcall::detail
