#include <algorithm>
#include <optional>
#include <system_error>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/tensorpipe/device_pipes.h>

namespace tensorcall::detail {

bool DevicePipes::carries(Rank to, const Message& message) {
  if (channels_ == nullptr || *has_failed_) {
    return false;
  }
  Peer& peer = peers_[to];
  const std::scoped_lock lock(peer.mutex);
  for (const Blob& blob : message.blobs) {
    const c10::Device source = blob.storage.device();
    const c10::Device target = blob.target.value_or(c10::kCPU);
    if (source.is_cpu()) {
      continue;
    }
    if (source.type() != channels_->type || target.type() != channels_->type) {
      return false;
    }
    if (!std::exchange(peer.asked, true)) {
      shared_.poller.post([this, to, source, target] { ask(to, source, target); });
    }
    if (!peer.joined.contains({source.index(), target.index()})) {
      return false;
    }
  }
  return peer.pipes != nullptr && peer.pipes->is_open(to);
}

void DevicePipes::send(Rank to, uint64_t placeholder, Message message) {
  for (const Blob& blob : message.blobs) {
    device_bytes_ += blob.is_on_device() ? blob.size : 0;
  }
  std::unique_lock lock(peers_[to].mutex);
  Pipes& pipes = *peers_[to].pipes;
  lock.unlock();
  pipes.send(to, placeholder, std::move(message));
}

const tensorpipe::channel::Context* DevicePipes::sample_of(size_t kind) {
  const auto [sample, is_new] = samples_.try_emplace(kind);
  try {
    if (is_new) {
      sample->second = channels_->kinds[kind].create();
    }
  } catch (const std::exception& error) {
    log_warning(shared_.own_name,
                "cannot start " + to_string(channels_->kinds[kind].channel) + ": " + error.what());
  }
  return sample->second && sample->second->isViable() ? sample->second.get() : nullptr;
}

DevicePipes::ChannelList DevicePipes::channels_for(const Peer& peer) {
  if (channels_ == nullptr || *has_failed_) {
    return {};
  }
  ChannelList channels{channels_->type_name, std::vector<Descriptors>(channels_->kinds.size()), {}};
  for (const c10::Device device : shared_.config.devices) {
    if (device.type() == channels_->type) {
      channels.listed.insert(with_index(device).index());
    }
  }
  if (channels.listed.empty() && !shared_.config.devices.empty()) {
    return {};
  }
  for (size_t kind = 0; kind < channels_->kinds.size(); ++kind) {
    using enum DeviceChannels::Use;
    const auto use = channels_->kinds[kind].use;
    if ((use == OnOneHost && !peer.config.nearby) ||
        (use == OnRequest && !shared_.config.cuda_gdr)) {
      continue;
    }
    if (const auto* sample = sample_of(kind)) {
      for (const auto& [device, descriptor] : sample->deviceDescriptors()) {
        if (device.type == channels_->type_name) {
          channels.by_kind[kind][device.index] = descriptor;
        }
      }
    }
  }
  return channels;
}

std::vector<DevicePipes::DeviceIndices> DevicePipes::joined_by(size_t kind, Rank peer,
                                                               const ChannelList& mine,
                                                               const ChannelList& theirs) try {
  std::vector<DeviceIndices> joined;
  if (mine.type_name == theirs.type_name && mine.by_kind.size() == theirs.by_kind.size()) {
    for (const auto& [here, my_descriptor] : mine.by_kind[kind]) {
      for (const auto& [there, their_descriptor] : theirs.by_kind[kind]) {
        // TensorPipe will ask about every pair, listed or not.
        if (sample_of(kind)->canCommunicateWithRemote(my_descriptor, their_descriptor) &&
            (theirs.listed.empty() || theirs.listed.contains(there))) {
          joined.emplace_back(here, there);
        }
      }
    }
  }
  if (!joined.empty() && channels_->kinds[kind].serves_one_peer_per_process &&
      first_to_show_.try_emplace({kind, theirs.by_kind[kind]}, peer).first->second != peer) {
    joined.clear();
  }
  return joined;
} catch (const std::exception& error) {
  log_warning(shared_.own_name, to_string(channels_->kinds[kind].channel) +
                                    " cannot reach a peer's device: " + error.what());
  return {};
}

bool DevicePipes::has_loop() try {
  if (!loop_) {
    loop_ = std::make_shared<EventLoop>("tensorcall-dev");
  }
  return true;
} catch (const std::system_error&) {
  return false;
}

void DevicePipes::ask(Rank rank, c10::Device source, c10::Device target) {
  if (!has_loop()) {
    const std::scoped_lock lock(peers_[rank].mutex);
    peers_[rank].asked = false;
    return;
  }
  Question question{channels_for(peers_[rank]), target.index(), {}};
  for (size_t kind = 0; kind < question.channels.by_kind.size(); ++kind) {
    const DeviceChannels::Kind& entry = channels_->kinds[kind];
    try {
      if (entry.make_trial_handle != nullptr && !question.channels.by_kind[kind].empty()) {
        question.trial_handles[kind] = entry.make_trial_handle(source);
      }
    } catch (const std::exception&) {
      log_warning(shared_.own_name, "cannot start " + to_string(entry.channel) + ": " +
                                        Failure::thrown(std::current_exception()).message);
      question.channels.by_kind[kind].clear();
    }
  }
  shared_.owner.send_on_link(rank, control_message(ControlKind::ChannelQuestion, question));
}

bool DevicePipes::is_ready(c10::Device target) const try {
  // Starting a device takes too long for the loop. The thread that reads a tensor for it does that.
  if (!is_in_use(target)) {
    return false;
  }
  for (const c10::Device device : devices_in_use()) {
    if (device.type() == channels_->type) {
      discard_buffer(device);
    }
  }
  return true;
} catch (const c10::Error&) {
  return false;
}

bool DevicePipes::opens_trial_handle(size_t kind, const Peer& peer, const Question& question) const
    try {
  if (const auto open = channels_->kinds[kind].open_trial_handle) {
    open(question.trial_handles.at(kind),
         {channels_->type, static_cast<c10::DeviceIndex>(question.target)});
  }
  return true;
} catch (const std::exception&) {
  log_warning(shared_.own_name, to_string(channels_->kinds[kind].channel) +
                                    " cannot open the memory of " + peer.config.name + ": " +
                                    Failure::thrown(std::current_exception()).message);
  return false;
}

void DevicePipes::on_question(Rank from, Bytes body) {
  const auto question = unpack<Question>(std::move(body));
  std::optional<ChannelList> mine = channels_for(peers_[from]);
  if (!mine->by_kind.empty() &&
      !(is_ready({channels_->type, static_cast<c10::DeviceIndex>(question.target)}) &&
        has_loop())) {
    mine.reset();
  }
  for (size_t kind = 0; mine && kind < mine->by_kind.size(); ++kind) {
    if (joined_by(kind, from, *mine, question.channels).empty() ||
        !opens_trial_handle(kind, peers_[from], question)) {
      mine->by_kind[kind].clear();
    }
  }
  shared_.owner.send_on_link(from, control_message(ControlKind::ChannelAnswer, mine));
}

void DevicePipes::on_answer(Rank from, Bytes body) {
  const auto answer = unpack<std::optional<ChannelList>>(std::move(body));
  Peer& peer = peers_[from];
  if (!answer) {
    const std::scoped_lock lock(peer.mutex);
    peer.asked = false;
    return;
  }
  const ChannelList& theirs = *answer;
  const ChannelList mine = channels_for(peer);
  KindSet chosen;
  std::set<DeviceIndices> joined;
  for (size_t kind = 0; kind < mine.by_kind.size(); ++kind) {
    for (const DeviceIndices& devices : joined_by(kind, from, mine, theirs)) {
      if (joined.insert(devices).second) {
        chosen.set(kind);
      }
    }
  }
  if (chosen.none()) {
    log_warning(shared_.own_name, "has no channel to the devices of " + peer.config.name +
                                      ", so their tensors go through the host");
    return;
  }
  Pipes& pipes = pipes_for(base_purpose_ + static_cast<uint32_t>(chosen.to_ulong()));
  pipes.open(from);
  const std::scoped_lock lock(peer.mutex);
  peer.joined = std::move(joined);
  peer.pipes = &pipes;
}

Pipes& DevicePipes::pipes_for(uint32_t purpose) {
  const KindSet kinds(purpose - base_purpose_);
  bool is_offered = loop_ && kinds.any() && kinds.to_ulong() == purpose - base_purpose_;
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    is_offered &= !kinds[kind] || (samples_.contains(kind) && sample_of(kind) != nullptr);
  }
  if (!is_offered) {
    Reader::fail("it names channels that were never offered");
  }
  if (!sets_.contains(purpose)) {
    sets_.emplace(purpose,
                  std::make_unique<Pipes>(purpose, shared_, loop_,
                                          DeviceChannelChoice{channels_, kinds, has_failed_}));
  }
  return *sets_.at(purpose);
}

void DevicePipes::drop(Rank rank) {
  for (const auto& [set, pipes] : sets_) {
    pipes->drop(rank);
  }
}

void DevicePipes::close() {
  for (const auto& [set, pipes] : sets_) {
    pipes->close();
  }
  for (const auto& [kind, sample] : std::exchange(samples_, {})) {
    if (sample) {
      sample->join();
    }
  }
  if (loop_) {
    loop_->stop();
  }
}

}  // namespace tensorcall::detail
