#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/agent/calls/messenger.h>
#include <tensorcall/base/log.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// What one service has attached to a message. A message's trailer is a list of these.
struct Section {
  ServiceId service;
  Bytes content;
};

void add_trailer(Message& message, const Bytes& trailer) {
  message.header.trailer_size = static_cast<uint32_t>(trailer.size());
  message.body += trailer;
}

}  // namespace

Messenger::Messenger(Runtime& runtime, const Membership& members, Transport& transport,
                     const Routes& routes, const Limits& limits,
                     std::shared_ptr<BufferPool> buffers)
    : runtime_(runtime),
      members_(members),
      transport_(transport),
      routes_(routes),
      limits_(limits),
      buffers_(std::move(buffers)),
      flow_(limits.max_queued_bytes),
      staging_(transport, std::bind_front(&Messenger::on_device_failed, this)) {}

Writer Messenger::make_writer() const {
  Writer out(limits_);
  out.set_allocator(allocate_);
  return out;
}

Message Messenger::finish(Writer&& out, Rank to, const CallScope& scope) {
  fence_device_tensors(to, out.message());
  std::vector<Section> sections;
  for (size_t id = kLastAttachingService; id >= kFirstAttachingService; --id) {
    if (Bytes content = routes_.services[id]->attach(out, to, scope); !content.empty()) {
      sections.push_back({static_cast<ServiceId>(id), std::move(content)});
    }
  }
  Message message = std::move(out).take();
  if (sections.empty() && message.blobs.empty()) {
    return message;
  }
  const Bytes trailer = sections.empty() ? Bytes() : pack(sections);
  try {
    add_trailer(message, trailer);
    buffers_->snapshot(message);
  } catch (const std::bad_alloc&) {
    // What is attached waits for the peer, so it goes alone, as the reply to no call.
    Message remains{make_header(ServiceId::Client, ReplyKind::Value)};
    add_trailer(remains, trailer);
    send(to, std::move(remains));
    throw;
  }
  return message;
}

void Messenger::snapshot(Message& message, std::span<const Rank> receivers) const {
  const auto sharers = std::ranges::count_if(receivers, [this](Rank rank) {
    return rank != members_.own_rank() && transport_.shares_snapshots_with(rank);
  });
  buffers_->snapshot(message, sharers > 1 ? Sharing::Shared : Sharing::Private);
}

void Messenger::fence_device_tensors(Rank to, Message& message) const {
  if (to == members_.own_rank()) {
    // The two sides share their devices' memory, so they are ordered as a local call would be.
    message.fence = Fence(devices_in_use(), message.device_storages());
  } else if (message.has_device_blobs()) {
    message.fence = Fence({}, message.device_storages());
  }
}

void Messenger::send(Rank to, Message message) {
  if (runtime_.tracer() != nullptr) [[unlikely]] {
    trace_transfer(TraceKind::TransferSent, to, message);
  }
  if (to != members_.own_rank()) {
    if (!staging_.holds_back(to, message)) {
      transport_.send(to, std::move(message));
    }
  } else if (!runtime_.stopped()) {
    buffers_->snapshot(message);
    receive(to, std::move(message));
  }
}

void Messenger::receive(Rank from, Message message) {
  const NoUserCode receiving(runtime_);
  try {
    Service& receiver = routes_.at(message.header.service);
    if (runtime_.tracer() != nullptr) [[unlikely]] {
      trace_transfer(TraceKind::TransferReceived, from, message);
    }
    // The transport checks only what it has to allocate.
    if (message.header.window != Window::None && message.blobs.empty() &&
        message.body.size() > limits_.max_message_bytes &&
        message.body.size() - limits_.max_message_bytes > message.header.trailer_size) {
      message.refusal = Refusal::OverLimit;
    }
    Inbound inbound{from, Charge::of(message), message.total_bytes(),
                    Reader(std::move(message), limits_)};
    if (const std::string_view trailer = inbound.in.trailer(); !trailer.empty()) {
      for (Section& section : unpack<std::vector<Section>>(Bytes(trailer))) {
        Reader in(Message{{}, std::move(section.content)});
        routes_.at(section.service).detach(in, inbound);
      }
    }
    receiver.on_message(std::move(inbound));
  } catch (const std::exception& error) {
    log_warning(runtime_.name(),
                "dropped a message from " + members_.name(from) + ": " + error.what());
  }
}

void Messenger::give_back(Rank from, const Charge& charge) {
  const std::optional<uint64_t> total = flow_.finish(from, charge);
  if (total && from == members_.own_rank()) {
    flow_.credit(from, charge.window, *total);
    announce_credit(from);
  } else if (total) {
    send(from, {make_header(ServiceId::Credits, charge.window, *total)});
  }
}

void Messenger::on_message(Inbound message) {
  const Header& header = message.in.header();
  flow_.credit(message.from, static_cast<Window>(header.kind), header.id);
  announce_credit(message.from);
}

void Messenger::announce_credit(Rank peer) {
  routes_.at(ServiceId::Client).on_credit(peer);
  routes_.at(ServiceId::Server).on_credit(peer);
}

// The receiver finds the data missing, and so fails the call at once.
void Messenger::on_device_failed(Rank to, Message& message, const std::string& cause) {
  log_warning(runtime_.name(), "a device failed before its tensors could be sent: " + cause);
  flow_.drop_blobs(to, message);
  announce_credit(to);
}

void Messenger::check_member(int64_t rank) {
  if (members_.dynamic() && rank >= 0 && rank < kMaxRanks && !members_.contains(rank)) {
    transport_.drop_peer(static_cast<Rank>(rank), "the two could not reach each other");
  } else {
    members_.check_known(rank);
  }
}

void Messenger::close() {
  staging_.stop();
  transport_.close();
}

void Messenger::trace_transfer(TraceKind kind, Rank peer, const Message& message) const {
  if (const auto name = routes_.at(message.header.service).transfer_name(message); !name.empty()) {
    runtime_.tracer()->record(kind, Clock::now(), peer, message.header.id, message.total_bytes(),
                              name);
  }
}

void Messenger::add_stats(Stats& stats) const {
  stats.traffic = transport_.traffic();
  stats.traffic.staged_bytes = staging_.staged_bytes();
  for (const Rank peer : members_.visible()) {
    Path& path = entry_of(members_.info(peer), stats).path;
    if (peer == members_.own_rank()) {
      path.link = LinkKind::Local;
    } else if (!members_.is_lost(peer) && !runtime_.stopped()) {
      path = transport_.path_to(peer);
      if (staging_.has_staged_for(peer)) {
        path.channels.push_back(TensorChannel::PinnedHost);
      }
    }
  }
}

}  // namespace tensorcall::detail
