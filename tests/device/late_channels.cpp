#include "device/late_channels.h"

#include <functional>
#include <stdexcept>
#include <thread>
#include <unistd.h>

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tensorpipe/tensorpipe.h>

#include <tensorcall/transport/staging.h>

#include "late_device/late_device.h"

/// libtorch does not install the header of this interface.
class tensorpipe::channel::Channel {
 public:
  using Done = std::function<void(const Error&)>;

  virtual void send(Buffer from, size_t size, Done done) = 0;
  virtual void recv(Buffer to, size_t size, Done done) = 0;
  virtual void setId(std::string id) = 0;  // NOLINT(readability-identifier-naming)
  virtual void close() = 0;
  virtual ~Channel() = default;
};

namespace tensorcall::test {
namespace {

namespace channel = tensorpipe::channel;

struct LateBuffer {
  void* data;
  c10::Stream stream;

  // NOLINTNEXTLINE(readability-identifier-naming)
  tensorpipe::Device getDevice() const { return {"late", late::device_of(data)}; }
};

/// Goes through pinned memory and a channel of the CPU's.
class LateChannel final : public channel::Channel {
 public:
  explicit LateChannel(std::shared_ptr<Channel> carrier) : carrier_(std::move(carrier)) {}

  void send(tensorpipe::Buffer from, size_t size, Done done) override {
    const auto [data, stream] = from.unwrap<LateBuffer>();
    const detail::Blob host = detail::allocate_pinned(size, stream.device_type());
    late::copy_async(host.data(), data, size, stream);
    c10::Event copied(stream.device_type());
    copied.record(stream);
    done(tensorpipe::Error::kSuccess);
    last_send_ = std::jthread(
        [before = std::move(last_send_), copied = std::move(copied), host, this]() mutable {
          before = {};
          copied.synchronize();
          carrier_->send(tensorpipe::CpuBuffer{host.data()}, host.size,
                         [host](const tensorpipe::Error&) {});
        });
  }

  void recv(tensorpipe::Buffer to, size_t size, Done done) override {
    const auto buffer = to.unwrap<LateBuffer>();
    const detail::Blob host = detail::allocate_pinned(size, buffer.stream.device_type());
    carrier_->recv(tensorpipe::CpuBuffer{host.data()}, size,
                   [buffer, host, done = std::move(done)](const tensorpipe::Error& error) {
                     if (!error) {
                       late::copy_async(buffer.data, host.data(), host.size, buffer.stream);
                       c10::impl::VirtualGuardImpl(buffer.stream.device_type())
                           .recordDataPtrOnStream(host.storage.data_ptr(), buffer.stream);
                     }
                     done(error);
                   });
  }

  void setId(std::string id) override { carrier_->setId(std::move(id)); }
  void close() override { carrier_->close(); }

 private:
  const std::shared_ptr<Channel> carrier_;
  std::jthread last_send_;
};

class LateContext final : public channel::Context {
 public:
  template <bool IsBlind>
  static std::shared_ptr<Context> create() {
    return std::make_shared<LateContext>(IsBlind);
  }

  explicit LateContext(bool is_blind) : is_blind_(is_blind) {}

  bool isViable() const override { return true; }
  size_t numConnectionsNeeded() const override { return carrier_->numConnectionsNeeded(); }
  const std::unordered_map<tensorpipe::Device, std::string>& deviceDescriptors() const override {
    return descriptors_;
  }
  bool canCommunicateWithRemote(const std::string& /*local*/,
                                const std::string& /*remote*/) const override {
    if (is_blind_) {
      throw std::runtime_error("it cannot see that device");
    }
    return true;
  }
  std::shared_ptr<channel::Channel> createChannel(
      std::vector<std::shared_ptr<tensorpipe::transport::Connection>> connections,
      channel::Endpoint endpoint) override {
    return std::make_shared<LateChannel>(carrier_->createChannel(std::move(connections), endpoint));
  }
  void setId(std::string id) override { carrier_->setId(std::move(id)); }
  void close() override { carrier_->close(); }
  void join() override { carrier_->join(); }

 private:
  const bool is_blind_;
  const std::shared_ptr<Context> carrier_ = channel::basic::create();
  const std::string process_ = std::to_string(::getpid());
  const std::unordered_map<tensorpipe::Device, std::string> descriptors_{{{"late", 0}, process_},
                                                                         {{"late", 1}, process_}};
};

}  // namespace

const detail::DeviceChannels& late_channels() {
  using enum detail::DeviceChannels::Use;
  static const auto& channels = *new detail::DeviceChannels{
      c10::kPrivateUse1,
      "late",
      {{TensorChannel::CudaXth, OnOneHost, &LateContext::create<true>},
       {TensorChannel::CudaIpc, OnOneHost, &LateContext::create<false>, true},
       {TensorChannel::CudaBasic, Anywhere, &LateContext::create<false>}},
      [](void* data, c10::Stream stream) -> tensorpipe::Buffer {
        return LateBuffer{data, stream};
      }};
  return channels;
}

}  // namespace tensorcall::test
