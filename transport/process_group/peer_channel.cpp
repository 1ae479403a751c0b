#include <cstring>

#include <c10/util/thread_name.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/process_group/peer_channel.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

constexpr int kWatchTag = 1;

// An envelope is a batch's length and as much of the batch as fits. Any rest follows by itself.
constexpr size_t kEnvelopeBytes = size_t{256} << 10U;
constexpr size_t kFullBatchBytes = kEnvelopeBytes / 2;
constexpr uint64_t kMaxBatchBytes = uint64_t{64} << 20U;

enum class HeartbeatKind : uint8_t { Ping, Pong };

// After a failure, how long the receiver has to deliver what came before it.
constexpr std::chrono::seconds kTimeToDrain{1};

struct Batch {
  std::vector<Manifest> manifests;
  bool is_last;
};

std::string current_failure() {
  // Gloo's texts start with a source location, and end in advice for users of Python.
  std::string text = Failure::thrown(std::current_exception()).message;
  if (const size_t end = text.find("] "); text.starts_with('[') && end != std::string::npos) {
    text.erase(0, end + 2);
  }
  return text.substr(0, text.find(". "));
}

}  // namespace

PeerChannel::PeerChannel(SharedBackend& shared, Rank peer, const TransportConfig& config,
                         const Credentials& credentials, Transport::Receiver& receiver)
    : exchange_(shared, peer),
      secure_(exchange_, credentials),
      config_(config),
      receiver_(receiver),
      envelope_(std::make_unique_for_overwrite<char[]>(kEnvelopeBytes)) {}

void PeerChannel::start() {
  for (const auto job :
       {&PeerChannel::keep_sending, &PeerChannel::keep_receiving, &PeerChannel::watch}) {
    threads_.emplace_back([this, job] {
      c10::setThreadName("tensorcall-peer");
      (this->*job)();
    });
  }
}

PeerChannel::~PeerChannel() {
  stop();
}

void PeerChannel::send(Message message) {
  if (const std::scoped_lock lock(mutex_); !closing_) {
    queue_.push_back(std::move(message));
  }
  queued_.notify_one();
}

Deadline PeerChannel::check_heartbeat() {
  const Heartbeat::Action action = heartbeat_.check(config_.heartbeat_timeout);
  std::unique_lock lock(mutex_);
  if (action == Heartbeat::Action::GiveUp && !receiver_done_) {
    cause_ = Heartbeat::describe_silence(config_.heartbeat_timeout);
    lock.unlock();
    exchange_.interrupt();
  } else if (action == Heartbeat::Action::Ping && queue_.empty()) {
    lock.unlock();
    send({make_header(ServiceId::Transport, HeartbeatKind::Ping)});
  }
  return heartbeat_.next_check();
}

void PeerChannel::say_goodbye() {
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  queued_.notify_one();
}

void PeerChannel::wait_until_sent(Deadline deadline) {
  std::unique_lock lock(mutex_);
  ended_.wait_until(lock, deadline, [this] { return sender_done_; });
}

void PeerChannel::stop() {
  say_goodbye();
  exchange_.interrupt();
  for (std::thread& thread : std::exchange(threads_, {})) {
    thread.join();
  }
  exchange_.release();
}

void PeerChannel::keep_sending() {
  try {
    for (bool is_last = false; !is_last;) {
      const auto batch = std::make_shared<std::vector<Message>>();
      std::unique_lock lock(mutex_);
      queued_.wait(lock,
                   [this] { return is_open_ ? closing_ || !queue_.empty() : receiver_done_; });
      if (!is_open_) {
        break;
      }
      for (uint64_t bytes = 0; !queue_.empty() && bytes < kFullBatchBytes; queue_.pop_front()) {
        bytes += sizeof(Manifest) + queue_.front().total_bytes();
        batch->push_back(std::move(queue_.front()));
      }
      is_last = closing_ && queue_.empty();
      lock.unlock();
      send_batch(batch, is_last);
    }
  } catch (...) {
    give_up(current_failure());
  }
  std::deque<Message> unsent;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  closing_ = sender_done_ = true;
  unsent.swap(queue_);
  ended_.notify_all();
}

void PeerChannel::send_batch(const std::shared_ptr<std::vector<Message>>& batch, bool is_last) {
  Batch listing{{}, is_last};
  for (Message& message : *batch) {
    listing.manifests.push_back(take_manifest(message));
  }
  const Bytes packed = pack(listing);
  const auto framed = std::make_shared<Bytes>(pack(uint64_t{packed.size()}) + packed);
  const std::span<char> whole(*framed);
  secure_.send(whole.first(std::min(whole.size(), kEnvelopeBytes)), framed);
  if (whole.size() > kEnvelopeBytes) {
    secure_.send(whole.subspan(kEnvelopeBytes), framed);
  }
  for (Message& message : *batch) {
    // Heartbeats queue behind a large message, so each of its pieces counts as one.
    for (const BulkPiece piece : bulk_of(message, secure_.piece_bytes())) {
      secure_.send({piece.data, piece.size}, batch);
      heartbeat_.note_heard();  // The peer has posted a receive for this piece, so it lives.
    }
  }
}

void PeerChannel::keep_receiving() {
  std::string cause = "it has stopped";
  try {
    secure_.shake_hands();
    {
      const std::scoped_lock lock(mutex_);
      is_open_ = true;
    }
    queued_.notify_one();
    while (receive_batch()) {
    }
  } catch (...) {
    cause = current_failure();
    try {
      exchange_.signal(kWatchTag);  // A peer whose message we refused would wait to send the rest.
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is dead, then.
    }
  }
  {
    const std::scoped_lock lock(mutex_);
    closing_ = receiver_done_ = true;
    cause = cause_.empty() ? cause : cause_;
  }
  queued_.notify_one();
  ended_.notify_all();
  exchange_.interrupt();
  receiver_.on_peer_lost(exchange_.peer(), cause);
}

bool PeerChannel::receive_batch() {
  secure_.receive({envelope_.get(), kEnvelopeBytes}, nullptr);
  uint64_t size = 0;
  std::memcpy(&size, envelope_.get(), sizeof size);
  if (size > kMaxBatchBytes) {
    Reader::fail("a batch claims " + std::to_string(size) + " bytes");
  }
  heartbeat_.note_heard();
  const auto packed = std::make_shared<Bytes>(envelope_.get() + sizeof size,
                                              std::min(size, kEnvelopeBytes - sizeof size));
  if (const size_t received = packed->size(); received < size) {
    packed->resize(size);
    secure_.receive(std::span(*packed).subspan(received), packed);
  }
  auto batch = unpack<Batch>(std::move(*packed));
  for (Manifest& manifest : batch.manifests) {
    const auto message = std::make_shared<Message>(
        make_room(std::move(manifest), *config_.buffers, config_.limits.max_message_bytes));
    std::shared_ptr<Bytes> waste;
    for (const BulkPiece piece : bulk_of(*message, secure_.piece_bytes())) {
      if (piece.data != nullptr) {
        secure_.receive({piece.data, piece.size}, message);
      } else {
        waste = waste ? waste : std::make_shared<Bytes>(secure_.piece_bytes(), '\0');
        secure_.receive({waste->data(), piece.size}, waste);
      }
      heartbeat_.note_heard();
    }
    deliver(std::move(*message));
  }
  return !batch.is_last;
}

void PeerChannel::deliver(Message message) {
  if (message.header.service != ServiceId::Transport) {
    receiver_.on_message(exchange_.peer(), std::move(message));
  } else if (static_cast<HeartbeatKind>(message.header.kind) == HeartbeatKind::Ping) {
    heartbeat_.note_ping();
    send({make_header(ServiceId::Transport, HeartbeatKind::Pong)});
  }
}

void PeerChannel::watch() {
  try {
    exchange_.receive({&watched_byte_, 1}, kWatchTag);
    give_up("it refused a message, and dropped the connection");
  } catch (...) {
    give_up(current_failure());
  }
}

void PeerChannel::give_up(const std::string& cause) {
  std::unique_lock lock(mutex_);
  if (!ended_.wait_for(lock, kTimeToDrain, [this] { return receiver_done_; })) {
    cause_ = cause;
    lock.unlock();
    exchange_.interrupt();
  }
}

}  // namespace tensorcall::detail
