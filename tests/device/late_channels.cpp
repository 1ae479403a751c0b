#include "device/late_channels.h"

#include <atomic>
#include <deque>
#include <stdexcept>
#include <thread>
#include <unistd.h>

#include <ATen/Context.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tensorpipe/tensorpipe.h>

#include <tensorcall/transport/tensorpipe/interfaces.h>
#include <tensorcall/wire/message.h>

#include "late_device/late_device.h"

namespace tensorcall::test {
namespace {

namespace channel = tensorpipe::channel;

std::atomic<ChannelFault::Where> channel_fault = ChannelFault::Where::Nowhere;

void fail_if_told(ChannelFault::Where here) {
  if (channel_fault == here) {
    throw std::runtime_error("the late channel has failed");
  }
}

detail::Blob allocate_pinned(size_t size, c10::DeviceType type) {
  return {c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                       at::globalContext().getPinnedMemoryAllocator(type)),
          0, size};
}

struct LateBuffer {
  void* data;
  c10::Stream stream;

  // NOLINTNEXTLINE(readability-identifier-naming)
  tensorpipe::Device getDevice() const { return {"late", late::device_of(data)}; }
};

/// Goes through pinned memory, and a channel of the CPU's for each direction.
class LateChannel final : public channel::Channel {
 public:
  LateChannel(std::shared_ptr<Channel> outgoing, std::shared_ptr<Channel> incoming,
              std::jthread& last_send)
      : outgoing_(std::move(outgoing)), incoming_(std::move(incoming)), last_send_(last_send) {}

  void send(tensorpipe::Buffer from, size_t size, Done done) override {
    fail_if_told(ChannelFault::Where::Sending);
    const auto [data, stream] = from.unwrap<LateBuffer>();
    const detail::Blob host = allocate_pinned(size, stream.device_type());
    late::copy_async(host.data(), data, size, stream);
    c10::Event copied(stream.device_type());
    copied.record(stream);
    done(tensorpipe::Error::kSuccess);
    last_send_ = std::jthread([before = std::move(last_send_), copied = std::move(copied), host,
                               carrier = outgoing_]() mutable {
      before = {};
      copied.synchronize();
      carrier->send(tensorpipe::CpuBuffer{host.data()}, host.size,
                    [host](const tensorpipe::Error&) {});
    });
  }

  void recv(tensorpipe::Buffer to, size_t size, Done done) override {
    const auto buffer = to.unwrap<LateBuffer>();
    const detail::Blob host = allocate_pinned(size, buffer.stream.device_type());
    incoming_->recv(tensorpipe::CpuBuffer{host.data()}, size,
                    [buffer, host, done = std::move(done)](const tensorpipe::Error& error) {
                      if (!error) {
                        fail_if_told(ChannelFault::Where::Receiving);
                        late::copy_async(buffer.data, host.data(), host.size, buffer.stream);
                        c10::impl::VirtualGuardImpl(buffer.stream.device_type())
                            .recordDataPtrOnStream(host.storage.data_ptr(), buffer.stream);
                      }
                      done(error);
                    });
  }

  void setId(std::string /*id*/) override {}
  void close() override {
    outgoing_->close();
    incoming_->close();
  }

 private:
  const std::shared_ptr<Channel> outgoing_;
  const std::shared_ptr<Channel> incoming_;
  std::jthread& last_send_;
};

class LateContext final : public channel::Context {
 public:
  LateContext(std::shared_ptr<Context> (*create_carrier)(), bool is_blind)
      : is_blind_(is_blind), outgoing_(create_carrier()), incoming_(create_carrier()) {}

  bool isViable() const override { return true; }
  size_t numConnectionsNeeded() const override { return 2 * outgoing_->numConnectionsNeeded(); }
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
    const auto middle = connections.begin() + std::ssize(connections) / 2;
    std::vector out(connections.begin(), middle);
    std::vector in(middle, connections.end());
    if (endpoint == channel::Endpoint::kListen) {
      out.swap(in);
    }
    return std::make_shared<LateChannel>(outgoing_->createChannel(std::move(out), endpoint),
                                         incoming_->createChannel(std::move(in), endpoint),
                                         last_sends_.emplace_back());
  }
  void setId(std::string /*id*/) override {}
  void close() override {
    outgoing_->close();
    incoming_->close();
  }
  void join() override {
    last_sends_.clear();
    outgoing_->join();
    incoming_->join();
  }

 private:
  const bool is_blind_;
  /// A context has one queue, which a send's thread runs when it enters. With one context for both
  /// directions that thread could run a receive, whose fault nothing would catch there.
  const std::shared_ptr<Context> outgoing_;
  const std::shared_ptr<Context> incoming_;
  /// One for each channel, which cannot join its own: TensorPipe runs its queues on whichever
  /// thread enters them, so a channel may be destroyed on a thread that its last send is waiting
  /// for.
  std::deque<std::jthread> last_sends_;
  const std::string process_ = std::to_string(::getpid());
  const std::unordered_map<tensorpipe::Device, std::string> descriptors_{{{"late", 0}, process_},
                                                                         {{"late", 1}, process_}};
};

template <bool IsBlind>
std::shared_ptr<channel::Context> create_over_socket() {
  return std::make_shared<LateContext>(&channel::basic::create, IsBlind);
}

/// Like cuda_ipc, and unlike "basic", the cross-memory channel sends objects over its connections.
std::shared_ptr<channel::Context> create_across_memory() {
  return channel::cma::create()->isViable()
             ? std::make_shared<LateContext>(&channel::cma::create, false)
             : create_over_socket<false>();
}

std::string make_late_handle(c10::Device source) {
  return source.str();
}

void open_late_handle(const std::string& handle, c10::Device target) {
  TORCH_CHECK(c10::Device(handle).type() == target.type(), "this is no handle: ", handle);
  fail_if_told(ChannelFault::Where::OpeningHandles);
}

}  // namespace

ChannelFault::ChannelFault(Where where) {
  channel_fault = where;
}

ChannelFault::~ChannelFault() {
  channel_fault = Where::Nowhere;
}

const detail::DeviceChannels& late_channels() {
  using enum detail::DeviceChannels::Use;
  static const auto& channels = *new detail::DeviceChannels{
      c10::kPrivateUse1,
      "late",
      {{TensorChannel::CudaXth, OnOneHost, &create_over_socket<true>},
       {TensorChannel::CudaIpc, OnOneHost, &create_across_memory, true, &make_late_handle,
        &open_late_handle},
       {TensorChannel::CudaBasic, Anywhere, &create_over_socket<false>}},
      [](void* data, c10::Stream stream) -> tensorpipe::Buffer {
        return LateBuffer{data, stream};
      }};
  return channels;
}

}  // namespace tensorcall::test
