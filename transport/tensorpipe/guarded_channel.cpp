#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/interfaces.h>

namespace tensorcall::detail {
namespace {

using TpChannel = tensorpipe::channel::Channel;
using TpConnection = tensorpipe::transport::Connection;

/// What a context shares with its channels. They have one queue, so one exception stops them all.
///
/// Any thread may call any method. `mutex_` guards the fields, and is never held across a call.
class ChannelGuard : public std::enable_shared_from_this<ChannelGuard> {
 public:
  ChannelGuard(std::string name, std::shared_ptr<std::atomic<bool>> has_failed)
      : name_(std::move(name)), has_failed_(std::move(has_failed)) {}

  /// Makes a call into the channel, unless that has failed.
  template <class Call>
  void enter(const Call& call) {
    try {
      if (!error()) {
        call();
      }
    } catch (const std::exception&) {
      fail(Failure::thrown(std::current_exception()).message);
    }
  }

  /// Returns the callback for a transfer. `done` is called once: through that, or on a failure.
  TpChannel::Done track(TpChannel::Done done) {
    std::unique_lock lock(mutex_);
    const uint64_t id = ++transfers_started_;
    transfers_.emplace(id, std::move(done));
    lock.unlock();
    if (const tensorpipe::Error failure = error()) {
      finish(id, failure);
    }
    return [self = shared_from_this(), id](const auto& outcome) { self->finish(id, outcome); };
  }

  /// Closes the connection on a failure, which is how the peer learns of that.
  void watch(const std::shared_ptr<TpConnection>& connection) {
    std::unique_lock lock(mutex_);
    std::erase_if(connections_, [](const auto& known) { return known.expired(); });
    connections_.push_back(connection);
    lock.unlock();
    if (error()) {
      connection->close();
    }
  }

  tensorpipe::Error error() const {
    const std::scoped_lock lock(mutex_);
    return error_;
  }

 private:
  // What the pipe throws is no failure of the channel, so `enter` must not catch it.
  void finish(uint64_t id, const tensorpipe::Error& outcome) noexcept {
    std::unique_lock lock(mutex_);
    const auto transfer = transfers_.extract(id);
    lock.unlock();
    if (transfer) {
      transfer.mapped()(outcome);
    }
  }

  void fail(const std::string& cause) {
    const tensorpipe::Error failure = make_pipe_error(name_ + " failed: " + cause);
    *has_failed_ = true;
    std::unique_lock lock(mutex_);
    error_ = failure;
    const auto transfers = std::exchange(transfers_, {});
    const auto connections = std::exchange(connections_, {});
    lock.unlock();
    for (const auto& [id, done] : transfers) {
      done(failure);
    }
    for (const auto& weak : connections) {
      if (const auto connection = weak.lock()) {
        connection->close();
      }
    }
  }

  const std::string name_;
  const std::shared_ptr<std::atomic<bool>> has_failed_;
  mutable std::mutex mutex_;
  tensorpipe::Error error_;
  uint64_t transfers_started_ = 0;
  std::map<uint64_t, TpChannel::Done> transfers_;
  std::vector<std::weak_ptr<TpConnection>> connections_;
};

/// A channel does most of its work in the callbacks of its connections.
class GuardedConnection final : public TpConnection {
 public:
  GuardedConnection(std::shared_ptr<TpConnection> inner, std::shared_ptr<ChannelGuard> guard)
      : inner_(std::move(inner)), guard_(std::move(guard)) {
    guard_->watch(inner_);
  }

  void read(Received received) override { inner_->read(guarded(std::move(received))); }
  void read(void* to, size_t size, Received received) override {
    inner_->read(to, size, guarded(std::move(received)));
  }
  void write(const void* from, size_t size, Done done) override {
    inner_->write(from, size, guarded(std::move(done)));
  }
  void read(tensorpipe::AbstractNopHolder& to, Done done) override {
    inner_->read(to, guarded(std::move(done)));
  }
  void write(const tensorpipe::AbstractNopHolder& from, Done done) override {
    inner_->write(from, guarded(std::move(done)));
  }
  void setId(std::string id) override { inner_->setId(std::move(id)); }
  void close() override { inner_->close(); }

 private:
  template <class Callback>
  Callback guarded(Callback callback) const {
    return [guard = guard_, callback = std::move(callback)](const auto&... arguments) {
      guard->enter([&] { callback(arguments...); });
    };
  }

  const std::shared_ptr<TpConnection> inner_;
  const std::shared_ptr<ChannelGuard> guard_;
};

/// Destroying a part of a channel that has failed would wait for its locked queue, or throw again.
void keep_for_ever(std::shared_ptr<void> part) {
  static constinit std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<void>>;
  const std::scoped_lock lock(mutex);
  kept.push_back(std::move(part));
}

class GuardedChannel final : public TpChannel {
 public:
  /// `inner` is null only if the guard has failed.
  GuardedChannel(std::shared_ptr<TpChannel> inner, std::shared_ptr<ChannelGuard> guard,
                 const DeviceChannels& channels)
      : inner_(std::move(inner)), guard_(std::move(guard)), channels_(channels) {}
  ~GuardedChannel() override {
    close();
    if (guard_->error()) {
      keep_for_ever(inner_);
    }
  }

  void send(tensorpipe::Buffer from, size_t size, Done done) override {
    const Done tracked = guard_->track(std::move(done));
    guard_->enter([&] { inner_->send(native(from), size, tracked); });
  }
  void recv(tensorpipe::Buffer to, size_t size, Done done) override {
    const Done tracked = guard_->track(std::move(done));
    guard_->enter([&] { inner_->recv(native(to), size, tracked); });
  }
  void setId(std::string id) override {
    guard_->enter([&] { inner_->setId(id); });
  }
  void close() override {
    guard_->enter([&] { inner_->close(); });
  }

 private:
  tensorpipe::Buffer native(const tensorpipe::Buffer& buffer) const {
    const auto& [data, stream] = buffer.unwrap<DeviceBuffer>();
    return channels_.buffer(data, stream);
  }

  const std::shared_ptr<TpChannel> inner_;
  const std::shared_ptr<ChannelGuard> guard_;
  const DeviceChannels& channels_;
};

class GuardedContext final : public tensorpipe::channel::Context {
 public:
  GuardedContext(const DeviceChannelChoice& choice, const DeviceChannels::Kind& kind)
      : inner_(kind.create()),
        guard_(std::make_shared<ChannelGuard>(to_string(kind.channel), choice.has_failed)),
        channels_(*choice.channels) {}
  ~GuardedContext() override {
    if (guard_->error()) {
      keep_for_ever(inner_);
    }
  }

  bool isViable() const override { return inner_->isViable(); }
  size_t numConnectionsNeeded() const override { return inner_->numConnectionsNeeded(); }
  const std::unordered_map<tensorpipe::Device, std::string>& deviceDescriptors() const override {
    return inner_->deviceDescriptors();
  }
  bool canCommunicateWithRemote(const std::string& local,
                                const std::string& remote) const override {
    return inner_->canCommunicateWithRemote(local, remote);
  }
  std::shared_ptr<TpChannel> createChannel(std::vector<std::shared_ptr<TpConnection>> connections,
                                           tensorpipe::channel::Endpoint endpoint) override {
    for (auto& connection : connections) {
      connection = std::make_shared<GuardedConnection>(connection, guard_);
    }
    std::shared_ptr<TpChannel> channel;
    guard_->enter([&] { channel = inner_->createChannel(connections, endpoint); });
    return std::make_shared<GuardedChannel>(std::move(channel), guard_, channels_);
  }
  void setId(std::string id) override {
    guard_->enter([&] { inner_->setId(id); });
  }
  void close() override {
    guard_->enter([&] { inner_->close(); });
  }
  void join() override {
    guard_->enter([&] { inner_->join(); });
  }

 private:
  const std::shared_ptr<Context> inner_;
  const std::shared_ptr<ChannelGuard> guard_;
  const DeviceChannels& channels_;
};

}  // namespace

tensorpipe::Device DeviceBuffer::getDevice() const {
  return {c10::DeviceTypeName(stream.device_type(), /*lower_case=*/true), stream.device_index()};
}

std::shared_ptr<tensorpipe::channel::Context> start_guarded(const DeviceChannelChoice& choice,
                                                            const DeviceChannels::Kind& kind) {
  return std::make_shared<GuardedContext>(choice, kind);
}

}  // namespace tensorcall::detail
