#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include <c10/util/FunctionRef.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/bulk/manifest.h>

namespace tensorcall::detail {

/// What one pipe carries of a message: all of its bulk, or half.
///
/// A TensorPipe context copies on one thread, and one core cannot fill the memory bus. So on one
/// host a very large message goes in halves, through the pipes of two contexts.
struct PipeMessage {
  enum class Part : uint8_t { Whole, FirstHalf, SecondHalf };

  struct Metadata {
    /// The id of the placeholder that keeps the message's place in its lane, or 0. See Resequencer.
    uint64_t placeholder;
    /// Two halves share a serial, which no other message of their sender has.
    uint64_t serial;
    Part part;
    Manifest manifest;
  };

  static PipeMessage whole(uint64_t placeholder, Message message) {
    Metadata metadata{placeholder, 0, Part::Whole, take_manifest(message)};
    return {std::move(metadata), std::make_shared<Message>(std::move(message))};
  }

  PipeMessage half(uint64_t serial, Part part) const {
    return {{metadata.placeholder, serial, part, metadata.manifest}, message};
  }

  static std::vector<std::span<char>> pieces_of(Message& message, Part part) {
    std::vector<std::span<char>> pieces = bulk_of(message);
    for (std::span<char>& piece : pieces) {
      if (const size_t middle = piece.size() / 2; part != Part::Whole) {
        piece = part == Part::FirstHalf ? piece.first(middle) : piece.subspan(middle);
      }
    }
    return pieces;
  }

  Metadata metadata;
  std::shared_ptr<Message> message;
};

/// A message that pipes are filling in.
struct IncomingMessage {
  Message message;
  std::atomic<int> missing_parts = 1;
};

/// Lets the two halves of a message find the same memory. Any thread may call any method.
class Reassembler {
 public:
  /// `make_room` is called for the first half that comes. Throws if the sender has been dropped,
  /// since the other half would never come to claim the memory.
  std::shared_ptr<IncomingMessage> reassemble(Rank from, uint64_t serial,
                                              c10::function_ref<Message()> make_room) {
    const std::scoped_lock lock(mutex_);
    if (dropped_.contains(from)) {
      throw PeerLostError("it was given up before its tensors came");
    }
    if (auto first = awaiting_second_half_.extract({from, serial})) {
      return std::move(first.mapped());
    }
    const std::shared_ptr<IncomingMessage> incoming(new IncomingMessage{make_room(), 2});
    return awaiting_second_half_[{from, serial}] = incoming;
  }

  void drop(Rank peer) {
    const std::scoped_lock lock(mutex_);
    dropped_.insert(peer);
    std::erase_if(awaiting_second_half_,
                  [&](const auto& entry) { return entry.first.first == peer; });
  }

  /// Frees the halves that are left once the pipes have closed.
  void clear() {
    const std::scoped_lock lock(mutex_);
    awaiting_second_half_.clear();
  }

 private:
  std::mutex mutex_;
  std::set<Rank> dropped_;
  std::map<std::pair<Rank, uint64_t>, std::shared_ptr<IncomingMessage>> awaiting_second_half_;
};

}  // namespace tensorcall::detail
