// What libtorch asks of an accelerator, apart from its kernels.

#include <array>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <string_view>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "late_device/kernels.h"
#include "late_device/late_device.h"
#include "late_device/memory.h"
#include "late_device/streams.h"

namespace tensorcall::test::late {
namespace {

std::atomic<bool> is_failing = false;

std::atomic<std::int64_t> synchronized_devices = 0;

torch::Library kernel_table(const char* space, c10::DispatchKey key) {
  return {torch::Library::IMPL, space, key, __FILE__, __LINE__};
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { set_current_device(resolve(device).index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = current_device();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return exchange_stream(stream); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolve(device));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    device = resolve(device);
    const int pool = high_priority ? 1 : 0;
    const auto turn = turns_.at(device.index()).at(pool)++;
    return c10::Stream(c10::Stream::UNSAFE, device,
                       1 + pool * kStreamsInPool + turn % kStreamsInPool);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  bool queryStream(const c10::Stream& stream) const override { return query(stream); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    ++synchronized_devices;
    for (int id = 0; id < kStreamsOnDevice; ++id) {
      synchronize(c10::Stream(c10::Stream::UNSAFE, resolve({kDeviceType, index}), id));
    }
  }

  // An event is null until it is first recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of device ", int{index},
                " cannot be recorded on ", stream);
    if (*event == nullptr) {
      *event = new Event;
    }
    late::record(*static_cast<Event*>(*event), stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      wait(stream, *static_cast<Event*>(event));
    }
  }
  bool queryEvent(void* event) const override {
    TORCH_CHECK(!is_failing, "the late device has failed");
    return event == nullptr || query(*static_cast<Event*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      synchronize(*static_cast<Event*>(event));
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer,
                             const c10::Stream& stream) const override {
    record_use(pointer, stream);
  }

 private:
  mutable std::array<std::array<std::atomic<std::int64_t>, 2>, kDeviceCount> turns_{};
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index < kDeviceCount; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device().index(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* pointer) const override {
    const auto block = block_at(pointer);
    return block && block->device.is_cpu();
  }
  c10::Device getDeviceFromPtr(void* pointer) const override {
    const c10::DeviceIndex index = device_of(pointer);
    TORCH_CHECK(index >= 0, "the pointer is not into a late device's memory");
    return {kDeviceType, index};
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

void report() {
  for (c10::DeviceIndex index = 0; index < kDeviceCount; ++index) {
    if (const std::int64_t count = work_done(index); count > 0) {
      std::cerr << c10::str("late:", int{index}, " ran ", count, " kernels\n");
    }
  }
  if (const std::int64_t count = reused_blocks(); count > 0) {
    std::cerr << c10::str(count, " blocks were freed too early\n");
  }
}

[[maybe_unused]] const bool kInstalledOnLoad = [] {
  const char* const wanted = std::getenv("TENSORCALL_TEST_LATE_DEVICE");
  if (wanted == nullptr || std::string_view(wanted) != "1") {
    return false;
  }
  install();
  return std::atexit(&report) == 0;
}();

}  // namespace

void set_failing(bool on) {
  is_failing = on;
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    // libtorch keeps these for the life of the process.
    static auto* const guard = new Guard;
    static auto* const hooks = new Hooks;
    static auto* const others =
        new torch::Library(kernel_table("_", c10::DispatchKey::PrivateUse1));
    static auto* const dense =
        new torch::Library(kernel_table("aten", c10::DispatchKey::PrivateUse1));
    static auto* const sparse =
        new torch::Library(kernel_table("aten", c10::DispatchKey::SparsePrivateUse1));
    static auto* const sparse_others =
        new torch::Library(kernel_table("_", c10::DispatchKey::SparsePrivateUse1));

    c10::register_privateuse1_backend("late");
    c10::impl::registerDeviceGuard(kDeviceType, guard);
    at::RegisterPrivateUse1HooksInterface(hooks);
    c10::SetAllocator(kDeviceType, device_allocator());
    add_fallback(*others);
    add_sparse_fallback(*sparse_others);
    add_tensor_kernels(*dense);
    add_layer_kernels(*dense);
    add_sparse_kernels(*sparse);
    at::globalContext().lazyInitDevice(kDeviceType);
  });
}

std::int64_t device_synchronizations() {
  return synchronized_devices;
}

}  // namespace tensorcall::test::late
