#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <sys/mman.h>
#include <thread>

#include <c10/core/CPUAllocator.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/link.h>

#include "support/patience.h"
#include "transport/connections.h"
#include "transport/messages.h"

namespace tensorcall::detail {
namespace {

using test::are_equal;
using test::numbered_message;

/// One side of a link. Its loop runs only while the test polls it, until `start_thread`.
struct LinkEnd final : Link::Owner {
  explicit LinkEnd(Rank rank) : link(*this, poller, rank, 1 - rank) {
    poller.count_busy_sockets(1);  // Otherwise `poll` would leave the opening to the thread.
    poller.begin_polling();
  }
  ~LinkEnd() override { poller.stop(); }

  /// The thread ticks only once, so a lost wakeup leaves it asleep.
  void start_thread() {
    poller.end_polling(AfterPolling::Sleep);
    poller.start([] { return Clock::now() + std::chrono::hours(1); }, [this] { link.flush(); });
  }

  void on_link_open(Link& /*link*/) override { is_open = true; }
  void on_link_message(Rank /*from*/, Message message) override {
    received.push_back(std::move(message));
    ++count;
  }
  void on_link_bulk(Rank /*from*/) override {}
  Message make_room_for(Manifest manifest) override {
    return make_room(std::move(manifest), *buffers, max_message_bytes);
  }
  void on_link_broken(Rank /*peer*/, uint64_t /*generation*/) override { is_broken = true; }
  void on_link_failed(Rank /*peer*/, const std::string& cause) override {
    failure = cause;
    link.close();
  }
  void on_ring_failed(Rank /*peer*/) override { failure = "the ring could not be opened"; }

  const std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>(0);
  uint64_t max_message_bytes = UINT32_MAX;
  Poller poller;
  Link link;
  bool is_open = false;
  bool is_broken = false;
  std::vector<Message> received;
  std::atomic<size_t> count = 0;
  std::string failure;
};

struct LinkPair {
  explicit LinkPair(LinkKind link_kind) : kind(link_kind) { connect(); }

  /// Whatever is under way on an earlier connection is lost.
  void connect() {
    const auto ends = test::connect_pair(/*nearby=*/kind == LinkKind::Ring);
    dialer.link.attach(ends[0]);
    acceptor.link.attach(ends[1]);
  }

  template <class Condition>
  [[nodiscard]] bool poll_until(Condition condition) {
    for (const Deadline deadline = Clock::now() + test::kPatience; !condition();) {
      if (Clock::now() >= deadline) {
        return false;
      }
      dialer.poller.poll();
      acceptor.poller.poll();
    }
    return true;
  }

  void open() {
    REQUIRE(poll_until([&] { return dialer.is_open && acceptor.is_open; }));
  }

  /// Sends frames of the largest size, each of which overfills the socket and the ring.
  std::vector<Message> send_largest_frames(uint64_t count) {
    std::vector<Message> sent;
    for (uint64_t id = 1; id <= count; ++id) {
      dialer.link.send(sent.emplace_back(numbered_message(id, kMaxFrameBodyBytes)));
    }
    return sent;
  }

  /// Returns whether the dialer's link has taken a message with one blob, which is added to `sent`.
  bool send_bulk(std::vector<Message>& sent, size_t body_bytes, size_t blob_bytes) {
    Message message = numbered_message(sent.size() + 1, body_bytes);
    numbered_message(sent.size(), blob_bytes)
        .body.copy(message.blobs.emplace_back(dialer.buffers->allocate(blob_bytes)).data(),
                   blob_bytes);
    Message copy = message;
    const bool is_taken = dialer.link.send_bulk(copy);
    if (is_taken) {
      sent.push_back(std::move(message));
    }
    return is_taken;
  }

  const LinkKind kind;
  LinkEnd dialer{0};
  LinkEnd acceptor{1};
};

}  // namespace

TEST_CASE("a link keeps the order of messages as it opens, and across new connections", "[link]") {
  const LinkKind kind = GENERATE(LinkKind::Socket, LinkKind::Ring);
  const uint64_t seed = GENERATE(1, 2, 3, 4, 5);
  CAPTURE(to_string(kind), seed);
  std::mt19937_64 random(seed);
  LinkPair pair(kind);
  std::array<LinkEnd*, 2> ends{&pair.dialer, &pair.acceptor};
  std::array<std::vector<Message>, 2> sent;
  for (uint64_t id = 1; id <= 200; ++id) {
    const size_t side = random() % 2;
    const size_t size = random() % (random() % 20 == 0 ? kMaxFrameBodyBytes : 100);
    ends[side]->link.send(sent[side].emplace_back(numbered_message(id, size)));
    ends[random() % 2]->poller.poll();
    if (seed > 2 && random() % 8 == 0) {
      pair.connect();
    }
  }
  REQUIRE(pair.poll_until([&] { return pair.dialer.count + pair.acceptor.count == 200; }));
  CHECK(are_equal(pair.acceptor.received, sent[0]));
  CHECK(are_equal(pair.dialer.received, sent[1]));
  CHECK(pair.dialer.link.kind() == kind);
  CHECK(pair.acceptor.link.kind() == kind);
}

TEST_CASE("a full link queues what is sent, and sleeping loops wake each other to deliver it",
          "[link]") {
  const LinkKind kind = GENERATE(LinkKind::Socket, LinkKind::Ring);
  CAPTURE(to_string(kind));
  LinkPair pair(kind);
  pair.open();
  std::vector<Message> sent = pair.send_largest_frames(4);
  pair.acceptor.link.drain();
  CHECK(pair.acceptor.count == 0);
  // There is room again, but this message must not overtake those in the queue.
  pair.dialer.link.send(sent.emplace_back(numbered_message(5, 1)));
  pair.dialer.start_thread();
  pair.acceptor.start_thread();
  REQUIRE(test::eventually([&] { return pair.acceptor.count == sent.size(); }));
  CHECK(are_equal(pair.acceptor.received, sent));
}

TEST_CASE("a link that closes in mid-frame delivers the whole frames, and then breaks",
          "[link][peer_loss]") {
  const LinkKind kind = GENERATE(LinkKind::Socket, LinkKind::Ring);
  CAPTURE(to_string(kind));
  LinkPair pair(kind);
  pair.open();
  const Message whole = numbered_message(0, 100);
  pair.dialer.link.send(whole);
  pair.send_largest_frames(1);
  pair.dialer.link.close();
  REQUIRE(pair.poll_until([&] { return pair.acceptor.is_broken; }));
  pair.acceptor.link.drain();
  CHECK(are_equal(pair.acceptor.received, {whole}));
  CHECK(pair.dialer.failure.empty());
}

TEST_CASE("the frames of threads that share a link stay whole, and in each thread's order",
          "[link]") {
  constexpr size_t kThreads = 4;
  constexpr size_t kMessages = 300;
  const LinkKind kind = GENERATE(LinkKind::Socket, LinkKind::Ring);
  CAPTURE(to_string(kind));
  LinkPair pair(kind);
  pair.open();
  pair.dialer.start_thread();
  pair.acceptor.start_thread();
  std::array<std::vector<Message>, kThreads> sent;
  std::array<std::jthread, kThreads> threads;
  for (size_t thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      for (uint64_t id = thread; id < kThreads * kMessages; id += kThreads) {
        pair.dialer.link.send(sent[thread].emplace_back(numbered_message(id, id * 37 % 3000)));
      }
    });
  }
  threads = {};
  REQUIRE(test::eventually([&] { return pair.acceptor.count == kThreads * kMessages; }));
  std::array<std::vector<Message>, kThreads> received;
  for (const Message& message : pair.acceptor.received) {
    received[message.header.id % kThreads].push_back(message);
  }
  CHECK(std::ranges::equal(received, sent, are_equal));
}

TEST_CASE("a link's bulk arrives once and in order, though no connection lasts a whole message",
          "[link]") {
  const uint64_t seed = GENERATE(1, 2, 3);
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  LinkPair pair(LinkKind::Socket);
  pair.open();
  std::vector<Message> sent;
  for (const size_t body_bytes : {10, 100'000, 0}) {
    REQUIRE(pair.send_bulk(sent, body_bytes, 300'000 + random() % 100));
    pair.dialer.link.send(sent.emplace_back(numbered_message(sent.size() + 1, 50)));
  }
  // A poll moves a few KiB.
  int connections = 0;
  REQUIRE(pair.poll_until([&, polls = 0]() mutable {
    if (++polls % 24 == 0) {
      pair.connect();
      ++connections;
    }
    return pair.acceptor.count == sent.size();
  }));
  CHECK(connections > 3);
  CHECK(are_equal(pair.acceptor.received, sent));
}

TEST_CASE("a link takes bulk only while small messages have little to wait behind", "[link]") {
  LinkPair pair(LinkKind::Socket);
  std::vector<Message> sent;
  pair.open();
  CHECK_FALSE(pair.send_bulk(sent, 10, kMostPromptBulkBytes + 1));
  REQUIRE(pair.send_bulk(sent, 10, 1'500'000));
  CHECK_FALSE(pair.send_bulk(sent, 10, 1'000'000));
  REQUIRE(pair.poll_until([&] { return sent[0].blobs[0].storage.use_count() == 1; }));
  CHECK(pair.send_bulk(sent, 10, 1'000'000));

  LinkPair on_ring(LinkKind::Ring);
  on_ring.open();
  CHECK_FALSE(on_ring.send_bulk(sent, 10, 100'000));
}

TEST_CASE("a link passes over the bulk of a message that its receiver refuses", "[link]") {
  LinkPair pair(LinkKind::Socket);
  pair.acceptor.max_message_bytes = 200'000;
  pair.open();
  std::vector<Message> sent;
  REQUIRE(pair.send_bulk(sent, 10, 200'001));
  REQUIRE(pair.send_bulk(sent, 10, 200'000));
  REQUIRE(pair.poll_until([&] { return pair.acceptor.count == 2; }));
  CHECK(pair.acceptor.received[0].refusal == Refusal::OverLimit);
  CHECK(are_equal({pair.acceptor.received[1]}, {sent[1]}));
}

TEST_CASE("a link fails, and does not try again, if its bulk is no longer in memory", "[link]") {
  constexpr size_t kBytes = 100'000;
  LinkPair pair(LinkKind::Socket);
  pair.open();
  // Without TLS it is the kernel that reads the memory.
  const auto ends = test::connect_pair(/*nearby=*/true);
  pair.dialer.link.attach(ends[0]);
  pair.acceptor.link.attach(ends[1]);
  void* const gone = ::mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Message message = numbered_message(1, 10);
  message.blobs.push_back({{c10::Storage::use_byte_size_t(), kBytes, c10::DataPtr(gone, c10::kCPU),
                            c10::GetCPUAllocator(), /*resizable=*/true},
                           0,
                           kBytes});
  REQUIRE(pair.dialer.link.send_bulk(message));
  CHECK(pair.poll_until([&] { return !pair.dialer.failure.empty(); }));
  CHECK_FALSE(pair.dialer.is_broken);
  ::munmap(gone, kBytes);
}

TEST_CASE("a link's thread takes over, and sends what could wait, when pollers stop coming",
          "[link]") {
  const LinkKind kind = GENERATE(LinkKind::Socket, LinkKind::Ring);
  CAPTURE(to_string(kind));
  LinkPair pair(kind);
  pair.open();
  pair.dialer.start_thread();
  pair.acceptor.start_thread();
  for (uint64_t id = 1; id <= 50; ++id) {
    for (LinkEnd* end : {&pair.dialer, &pair.acceptor}) {
      for (uint64_t visit = 0; visit < id; ++visit) {  // Enough of these make the thread stand by.
        end->poller.begin_polling();
        end->poller.poll();
        end->poller.end_polling(AfterPolling::Work);
      }
    }
    Message message = numbered_message(id, 10);
    message.can_wait = true;
    pair.dialer.link.send(message);
    REQUIRE(test::eventually([&] { return pair.acceptor.count == id; }));
  }
}

TEST_CASE("a link fails if its peer resumes from where nothing was sent", "[link][bad_messages]") {
  LinkPair pair(LinkKind::Socket);
  pair.open();
  const auto ends = test::connect_pair(/*nearby=*/false);
  Bytes frame;
  append_frame(frame, {make_header(ServiceId::Transport, ControlKind::Resume, 1'000'000)});
  ends[1]->write(frame);
  pair.dialer.link.attach(ends[0]);
  CHECK(pair.dialer.failure == "bad message: it resumes from where nothing was sent");
}

}  // namespace tensorcall::detail
