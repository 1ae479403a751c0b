#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include <tensorcall/transport/connection/connection.h>
#include <tensorcall/transport/connection/event_loop.h>

namespace tensorcall::detail {

/// Any number of ordered channels to one peer, over one connection at a time.
///
/// What is written goes in records, and is kept until the peer has acknowledged it. So when the
/// connection breaks the channels only pause: on the next one, each side says how many records it
/// has, and the other goes on from there.
///
/// A *note* is a small write that is copied, and waits at the receiver until it is read. *Data*
/// goes from the writer's memory to the reader's, and all that follows it waits until it is read.
/// So a reader must not need anything that was written later in order to ask for it.
///
/// It belongs to its loop. A callback must not call it, and gets a cause if it has failed.
class Multiplexer {
 public:
  using Cause = std::optional<std::string>;
  using Done = std::function<void(const Cause&)>;
  using NoteReader = std::function<void(const Cause&, std::string_view note)>;

  struct Callbacks {
    /// The connection of this generation has broken, and another is needed.
    std::function<void(uint64_t generation)> on_broken;
    /// The first note has come on a channel that this side has never used.
    std::function<void(uint32_t channel)> on_channel;
    /// The peer has broken the protocol, which has failed all channels.
    std::function<void(const std::string& cause)> on_violation;
  };

  Multiplexer(EventLoop& loop, Callbacks callbacks)
      : loop_(loop), callbacks_(std::move(callbacks)) {}

  /// Goes on over this connection, in place of any other.
  void attach(std::shared_ptr<Connection> connection);

  void write_note(uint32_t channel, Bytes note);
  /// A note that has arrived can still be read after a failure.
  void read_note(uint32_t channel, NoteReader reader);
  /// The memory is borrowed until `done`, and is read in the order of the writes.
  void write(uint32_t channel, std::string_view data, Done done);
  /// The size must be that of the write. With no memory, the data is thrown away.
  void read(uint32_t channel, char* memory, size_t size, Done done);
  /// Sends and receives what it can. Call it after a run of those four.
  void pump();

  /// Fails all reads and writes, for good. It must be called before the loop stops.
  void fail(const std::string& cause);

 private:
  enum class Kind : uint16_t { Resume, Acknowledgment, Note, Data };
  struct RecordHeader {
    Kind kind = Kind::Resume;
    /// This is not 0 in the last record of a write.
    uint16_t is_last = 0;
    uint32_t channel = 0;
    /// The bytes that follow, or for the first two kinds the number of records received.
    uint64_t size = 0;
  };
  struct Record {
    RecordHeader header;
    const char* data;
    /// The last record of a write holds what belongs to all of it.
    std::unique_ptr<Bytes> note = {};
    Done done = {};
  };
  struct Read {
    char* memory;
    size_t size;
    Done done;
  };
  struct Channel {
    std::deque<Bytes> notes;
    std::deque<NoteReader> note_readers;
    std::deque<Read> reads;
  };

  Record& queue(Kind kind, uint32_t channel, std::string_view bytes);
  /// Returns whether more is waiting to be sent.
  bool send_some();
  void note_sent(size_t size);
  /// Returns whether it waits for the connection, and not for a read.
  bool receive_some();
  void on_header();
  void on_acknowledgment(uint64_t count);
  /// Returns where the record's next bytes go, which is empty if no read waits for them.
  std::span<char> room();
  void on_record();
  void detach();

  EventLoop& loop_;
  const Callbacks callbacks_;
  Cause failure_;
  std::map<uint32_t, Channel> channels_;
  std::shared_ptr<Connection> connection_;
  std::optional<EventLoop::Watch> watch_;
  std::optional<EventLoop::Timer> next_look_;

  /// The records from number `acknowledged_` on. All before number `next_` have been sent.
  std::deque<Record> records_;
  uint64_t acknowledged_ = 0;
  uint64_t next_ = 0;
  size_t sent_of_next_ = 0;
  /// What is left to send of a record that is not numbered, which goes between two that are.
  Bytes interjection_;
  /// Whether the peer has said where to go on.
  bool is_resumed_ = false;

  uint64_t received_ = 0;
  uint64_t reported_ = 0;
  bool owes_acknowledgment_ = false;
  /// The record that is arriving, and how much has come of its header and of its bytes.
  RecordHeader header_;
  size_t header_bytes_ = 0;
  size_t record_bytes_ = 0;
  /// The whole records of the write that is arriving have this many bytes.
  size_t write_bytes_ = 0;
  Bytes note_;
  /// Data that is thrown away is read into this.
  Bytes waste_;
};

}  // namespace tensorcall::detail
