#include <atomic>
#include <future>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/tensorpipe/pipes.h>

#include "support/checks.h"

namespace tensorcall::detail {
namespace {

/// One worker's pipes to its only peer, with posted tasks in the place of their link.
class PipeEnd final : public Pipes::Owner {
 public:
  static constexpr Rank kPeer = 0;

  PipeEnd() { pipes.add_peer(kPeer, {"peer", kAddress, true}); }
  PipeEnd(const PipeEnd&) = delete;
  PipeEnd& operator=(const PipeEnd&) = delete;
  ~PipeEnd() override { pipes.close(); }

  void start(PipeEnd& peer) {
    peer_ = &peer;
    poller.start(std::chrono::seconds(1), [] {});
  }

  /// Returns the memory that was sent.
  c10::Storage send_blob() {
    const Blob blob = config_.buffers->allocate(2 * kMaxInlineTensorBytes);
    pipes.send(kPeer, PipeMessage::whole(0, {.header = {}, .blobs = {blob}}));
    return blob.storage;
  }

  /// The loop takes no later step until the result is destroyed.
  [[nodiscard]] std::promise<void> freeze() {
    std::promise<void> thaw;
    poller.post([thawed = thaw.get_future().share()] { thawed.wait(); });
    return thaw;
  }

  /// On the loop.
  void give_up() {
    pipes.drop(kPeer);
    has_given_up = true;
  }

 private:
  static constexpr const char* kAddress = "127.0.0.1";

  void send_on_link(Rank /*to*/, const Message& message) override {
    peer_->poller.post([&theirs = peer_->pipes, message] {
      if (static_cast<ControlKind>(message.header.kind) == ControlKind::PipeRequest) {
        theirs.on_request(kPeer, message.body);
      } else {
        theirs.on_offer(kPeer, message.body);
      }
    });
  }
  void on_pipe_message(Rank /*from*/, uint64_t /*placeholder*/, Message /*message*/) override {
    ++delivered;
  }
  void on_pipe_open(Rank /*peer*/, TensorChannel opened) override { channel = opened; }
  void on_pipe_failed(Rank /*peer*/, const std::string& /*cause*/) override { give_up(); }

  PipeEnd* peer_ = nullptr;
  const TransportConfig config_{.buffers = std::make_shared<BufferPool>(0)};
  Reassembler reassembler_;

 public:
  Poller poller;
  const Pipes::Shared shared{*this, poller, reassembler_, config_, {"self", {kAddress, 0}, ""}, {}};
  Pipes pipes{0, shared};
  std::atomic<TensorChannel> channel = TensorChannel::Basic;
  std::atomic<int> delivered = 0;
  std::atomic<bool> has_given_up = false;
};

struct PipePair {
  PipePair() {
    sender.start(receiver);
    receiver.start(sender);
  }
  PipePair(const PipePair&) = delete;
  PipePair& operator=(const PipePair&) = delete;
  ~PipePair() {
    sender.poller.stop();
    receiver.poller.stop();
  }

  void open_cross_memory_pipe() {
    sender.send_blob();
    REQUIRE(test::eventually([&] { return receiver.delivered == 1; }));
    if (receiver.channel != TensorChannel::Cma) {
      SKIP("memory cannot be read directly here");
    }
  }

  PipeEnd sender;
  PipeEnd receiver;
};

}  // namespace

TEST_CASE("half of a message keeps no memory if it comes after its sender was given up") {
  const auto pool = std::make_shared<BufferPool>(0);
  const Blob blob = pool->allocate(2 * kMaxInlineTensorBytes);
  const auto make_room = [&] { return Message{.header = {}, .blobs = {blob}}; };
  Reassembler reassembler;
  reassembler.reassemble(1, 7, make_room);
  CHECK(blob.storage.use_count() == 2);
  reassembler.drop(1);
  CHECK_THROWS_AS(reassembler.reassemble(1, 7, make_room), PeerLostError);
  CHECK(blob.storage.use_count() == 1);
  CHECK(reassembler.reassemble(2, 7, make_room) == reassembler.reassemble(2, 7, make_room));
}

TEST_CASE_METHOD(PipePair, "a copy out of a sender that has given its receiver up is not delivered",
                 "[heartbeats]") {
  open_cross_memory_pipe();
  {
    const auto frozen = receiver.freeze();  // It cannot tell how far its copy had come.
    const c10::Storage sent = sender.send_blob();
    REQUIRE(test::eventually([&] { return sent.use_count() == 1; }));
    sender.poller.post([&] { sender.give_up(); });
    REQUIRE(test::eventually([&] { return sender.has_given_up.load(); }));
  }
  REQUIRE(test::eventually([&] { return receiver.has_given_up.load(); }));
  CHECK(receiver.delivered == 1);
}

TEST_CASE_METHOD(PipePair, "the memory of a failed write is kept until the receiver is given up",
                 "[heartbeats]") {
  open_cross_memory_pipe();
  c10::Storage sent;
  {
    const auto frozen = sender.freeze();  // Its marker still says that what it has sent is valid.
    receiver.poller.stop();
    receiver.pipes.close();
    sent = sender.send_blob();
    CHECK_FALSE(
        test::eventually([&] { return sent.use_count() == 1; }, std::chrono::milliseconds(200)));
  }
  REQUIRE(test::eventually([&] { return sender.has_given_up.load(); }));
  CHECK(test::eventually([&] { return sent.use_count() == 1; }));
}

}  // namespace tensorcall::detail
