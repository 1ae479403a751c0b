#include <algorithm>
#include <array>

#include <tensorcall/transport/connection/multiplexer.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

// A broken connection wastes at most a record, and an acknowledgment waits for at most one.
constexpr size_t kMostRecordBytes = size_t{256} << 10U;
constexpr size_t kMostNoteBytes = size_t{1} << 30U;
// After this much in one direction, the other direction and the other peers have their turn.
constexpr size_t kBytesPerTurn = size_t{2} << 20U;
constexpr size_t kRecordsPerWrite = 8;
// Nobody waits for the acknowledgment of a note, so it can be late.
constexpr uint64_t kMostUnreportedRecords = 32;
constexpr std::chrono::milliseconds kPauseForDueBytes{100};

template <class T>
std::string_view bytes_in(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

void Multiplexer::attach(std::shared_ptr<Connection> connection) {
  if (failure_) {
    return;
  }
  detach();
  connection_ = std::move(connection);
  interjection_ = bytes_in(RecordHeader{.kind = Kind::Resume, .size = received_});
  reported_ = received_;
  owes_acknowledgment_ = false;
  pump();
}

void Multiplexer::detach() {
  watch_.reset();
  next_look_.reset();
  connection_.reset();
  is_resumed_ = false;
  sent_of_next_ = header_bytes_ = record_bytes_ = 0;
}

Multiplexer::Record& Multiplexer::queue(Kind kind, uint32_t channel, std::string_view bytes) {
  channels_.try_emplace(channel);
  do {
    const size_t size = std::min(bytes.size(), kMostRecordBytes);
    const uint16_t is_last = size == bytes.size() ? 1 : 0;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the header has the size.
    records_.push_back({{kind, is_last, channel, size}, bytes.data()});
    bytes.remove_prefix(size);
  } while (!bytes.empty());
  return records_.back();
}

void Multiplexer::write_note(uint32_t channel, Bytes note) {
  if (!failure_) {
    auto kept = std::make_unique<Bytes>(std::move(note));
    Record& last = queue(Kind::Note, channel, *kept);
    last.note = std::move(kept);
  }
}

void Multiplexer::write(uint32_t channel, std::string_view data, Done done) {
  if (failure_) {
    done(failure_);
  } else {
    queue(Kind::Data, channel, data).done = std::move(done);
  }
}

void Multiplexer::read_note(uint32_t channel, NoteReader reader) {
  if (const auto found = channels_.find(channel);
      found != channels_.end() && !found->second.notes.empty()) {
    reader(std::nullopt, found->second.notes.front());
    found->second.notes.pop_front();
  } else if (failure_) {
    reader(failure_, {});
  } else {
    channels_[channel].note_readers.push_back(std::move(reader));
  }
}

void Multiplexer::read(uint32_t channel, char* memory, size_t size, Done done) {
  if (failure_) {
    done(failure_);
  } else {
    channels_[channel].reads.push_back({memory, size, std::move(done)});
  }
}

void Multiplexer::pump() {
  if (!connection_) {
    return;
  }
  try {
    if (!watch_) {
      watch_.emplace(loop_, connection_->socket(), [this] { pump(); });
      next_look_.emplace(loop_, [this] { pump(); });
    }
    const bool reading = receive_some();
    watch_->want(reading, send_some());
    loop_.keep_awake();
    if (reading && connection_->awaits_bytes()) {
      next_look_->start(kPauseForDueBytes);
    }
  } catch (const ConnectionBroken&) {
    const uint64_t generation = connection_->terms().generation;
    detach();
    callbacks_.on_broken(generation);
  } catch (const std::exception& error) {
    fail(error.what());
    callbacks_.on_violation(error.what());
  }
}

bool Multiplexer::send_some() {
  for (size_t budget = kBytesPerTurn;;) {
    if (owes_acknowledgment_ && interjection_.empty() && sent_of_next_ == 0) {
      interjection_ = bytes_in(RecordHeader{.kind = Kind::Acknowledgment, .size = received_});
      reported_ = received_;
      owes_acknowledgment_ = false;
    }
    std::array<std::string_view, 1 + 2 * kRecordsPerWrite> parts;
    size_t count = 0;
    size_t skipped = sent_of_next_;
    const auto add = [&](std::string_view part) {
      if (part.size() > skipped) {
        parts[count++] = part.substr(skipped);
      }
      skipped -= std::min(skipped, part.size());
    };
    add(interjection_);
    // An acknowledgment that is owed goes as soon as the record under way has.
    const uint64_t end = std::min(acknowledged_ + records_.size(),
                                  next_ + (owes_acknowledgment_ ? 1 : kRecordsPerWrite));
    for (uint64_t number = next_; is_resumed_ && number < end; ++number) {
      const Record& record = records_[number - acknowledged_];
      add(bytes_in(record.header));
      add({record.data, record.header.size});
    }
    if (count == 0 && connection_->is_flushed()) {
      return false;
    }
    const size_t size = connection_->write(std::span(parts).first(count));
    note_sent(size);
    if (size == 0 || size >= budget || !connection_->is_flushed()) {
      return true;
    }
    budget -= size;
  }
}

void Multiplexer::note_sent(size_t size) {
  const size_t of_interjection = std::min(size, interjection_.size());
  interjection_.erase(0, of_interjection);
  sent_of_next_ += size - of_interjection;
  while (sent_of_next_ != 0) {
    const size_t whole = sizeof(RecordHeader) + records_[next_ - acknowledged_].header.size;
    if (sent_of_next_ < whole) {
      break;
    }
    sent_of_next_ -= whole;
    ++next_;
  }
}

bool Multiplexer::receive_some() {
  for (size_t total = 0; total < kBytesPerTurn || connection_->has_input();) {
    const bool is_in_header = header_bytes_ < sizeof header_;
    const std::span<char> space =
        is_in_header
            ? std::span(reinterpret_cast<char*>(&header_), sizeof header_).subspan(header_bytes_)
            : room();
    if (space.empty()) {
      return false;
    }
    const size_t size = connection_->read(space);
    if (size == 0) {
      break;
    }
    total += size;
    (is_in_header ? header_bytes_ : record_bytes_) += size;
    if (is_in_header && header_bytes_ == sizeof header_) {
      on_header();
    }
    if (header_bytes_ == sizeof header_ && record_bytes_ == header_.size) {
      on_record();
    }
  }
  return true;
}

void Multiplexer::on_header() {
  if (is_resumed_ == (header_.kind == Kind::Resume)) {
    Reader::fail("a connection must resume exactly once");
  }
  if (header_.kind == Kind::Resume || header_.kind == Kind::Acknowledgment) {
    header_bytes_ = 0;
    if (!std::exchange(is_resumed_, true)) {
      next_ = header_.size;
    }
    on_acknowledgment(header_.size);
  } else if (header_.size > kMostRecordBytes || header_.kind > Kind::Data ||
             (header_.kind == Kind::Data && header_.size == 0)) {
    Reader::fail("a record is of no known kind or size");
  } else if (header_.kind == Kind::Note) {
    if (write_bytes_ + header_.size > kMostNoteBytes) {
      Reader::fail("a note is too long");
    }
    note_.resize(write_bytes_ + header_.size);
  }
}

void Multiplexer::on_acknowledgment(uint64_t count) {
  if (count < acknowledged_ || count > next_ || count - acknowledged_ > records_.size()) {
    Reader::fail("it acknowledges what was never sent");
  }
  for (; acknowledged_ < count; ++acknowledged_) {
    const Done done = std::move(records_.front().done);
    records_.pop_front();
    if (done) {
      done(std::nullopt);
    }
  }
}

std::span<char> Multiplexer::room() {
  const size_t offset = write_bytes_ + record_bytes_;
  const size_t size = header_.size - record_bytes_;
  if (header_.kind == Kind::Note) {
    return {note_.data() + offset, size};
  }
  const auto channel = channels_.find(header_.channel);
  if (channel == channels_.end()) {
    Reader::fail("data comes on a channel that is not open");
  }
  if (channel->second.reads.empty()) {
    return {};
  }
  const Read& read = channel->second.reads.front();
  if (offset + size > read.size || (offset + size == read.size) != (header_.is_last != 0)) {
    Reader::fail("its data has another size than was expected");
  }
  if (read.memory == nullptr) {
    waste_.resize(kMostRecordBytes);
    return {waste_.data(), size};
  }
  return {read.memory + offset, size};
}

void Multiplexer::on_record() {
  header_bytes_ = record_bytes_ = 0;
  write_bytes_ = header_.is_last != 0 ? 0 : write_bytes_ + header_.size;
  ++received_;
  if (header_.is_last == 0) {
    return;
  }
  owes_acknowledgment_ |=
      header_.kind == Kind::Data || received_ - reported_ >= kMostUnreportedRecords;
  const auto [entry, is_new] = channels_.try_emplace(header_.channel);
  Channel& channel = entry->second;
  if (header_.kind == Kind::Data) {
    const Done done = std::move(channel.reads.front().done);
    channel.reads.pop_front();
    done(std::nullopt);
  } else if (channel.note_readers.empty()) {
    channel.notes.push_back(std::exchange(note_, {}));
  } else {
    const NoteReader reader = std::move(channel.note_readers.front());
    channel.note_readers.pop_front();
    reader(std::nullopt, std::exchange(note_, {}));
  }
  if (is_new) {
    callbacks_.on_channel(header_.channel);
  }
}

void Multiplexer::fail(const std::string& cause) {
  if (failure_) {
    return;
  }
  failure_ = cause;
  detach();
  for (const Record& record : std::exchange(records_, {})) {
    if (record.done) {
      record.done(failure_);
    }
  }
  for (auto& [id, channel] : channels_) {
    for (const NoteReader& reader : std::exchange(channel.note_readers, {})) {
      reader(failure_, {});
    }
    for (const Read& read : std::exchange(channel.reads, {})) {
      read.done(failure_);
    }
  }
  std::erase_if(channels_, [](const auto& entry) { return entry.second.notes.empty(); });
  Bytes().swap(waste_);
}

}  // namespace tensorcall::detail
