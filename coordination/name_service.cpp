#include <tensorcall/agent/calls/client.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/name_service.h>
#include <tensorcall/coordination/queue_state.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kLongestName = 1024;

constexpr Function<"publish", bool(std::string)> kClaimName;
constexpr Function<"lookup", std::optional<Publication>(std::string)> kFindName;

std::string quoted_name(const std::string& name) {
  return "'" + printable(name) + "'";
}

void check_name(const std::string& name) {
  if (name.empty() || name.size() > kLongestName) {
    throw UsageError("a published name has 1 to " + std::to_string(kLongestName) +
                     " bytes, and this one has " + std::to_string(name.size()));
  }
}

/// A queue that lives on its publisher shows in the stats under its name.
void label_queue(const Publication& publication, const std::string& name) {
  if (publication.type.starts_with("queue<") && publication.handle->object()) {
    publication.handle->object()->value_of_type(typeid(QueueState)).as<QueueState>().set_name(name);
  }
}

template <auto F>
FuturePtr ask_about_name(Runtime& agent, Destination to, const std::string& name) {
  Call call(agent.shared_from_this(), to, make_header(ServiceId::Server, 0), function_info<F>(),
            CallStyle::Barrier);
  call.name_handler(function_info<F>());
  call.arguments().write(name);
  return std::move(call).send(result_decoder<F>());
}

}  // namespace

void publish(Runtime& agent, const std::string& name, Publication publication) {
  agent.coordinator().names().publish(name, std::move(publication));
}

Publication lookup(Runtime& agent, const std::string& name, const std::string& type,
                   std::optional<Duration> timeout) {
  Publication found =
      agent.coordinator().names().lookup(name, timeout.value_or(agent.rpc_timeout()));
  if (type != kAnyType && found.type != type &&
      !(found.type == kPythonReference && type.starts_with("rref<"))) {
    throw ProtocolError(quoted_name(name) + " was published as " + printable(found.type) +
                        ", not as " + type);
  }
  return found;
}

void NameService::add_to(Registry& registry) {
  registry.add<kClaimName>([](const std::string& name) {
    return scope_agent()->coordinator().names().objects_to(current_scope().caller, name);
  });
  registry.add<kFindName>(
      [](const std::string& name) { return scope_agent()->coordinator().names().find_own(name); });
}

void NameService::publish(const std::string& name, Publication publication) {
  runtime_.check_running();
  check_name(name);
  const RefHandlePtr& handle = publication.handle;
  if (!handle || handle->agent().get() != &runtime_) {
    throw UsageError("cannot publish " + quoted_name(name) + ": its reference or queue " +
                     (handle ? "belongs to another agent" : "is empty"));
  }
  const auto taken_by = [&](Rank holder) {
    const std::string& worker = members_.name(holder);
    return UsageError(worker + " has published " + quoted_name(name) + " already", worker);
  };
  std::unique_lock lock(mutex_);
  const auto [entry, is_new] = own_.try_emplace(name);
  lock.unlock();
  if (!is_new) {
    throw taken_by(members_.own_rank());
  }
  try {
    const std::optional<Rank> holder = ask_members(name);
    lock.lock();
    if (const auto other = holder ? holder : entry->second.rival) {
      throw taken_by(*other);
    }
    runtime_.check_running();
  } catch (...) {
    if (!lock) {
      lock.lock();
    }
    own_.erase(entry);
    throw;
  }
  const uint64_t serial = ++serials_;
  entry->second = {publication, serial};
  hints_[{name, members_.own_rank()}] = serial;
  announce_change(lock);
  tell_all({name, serial, true});
  label_queue(publication, name);
}

std::optional<Rank> NameService::ask_members(const std::string& name) {
  std::map<Rank, FuturePtr> answers;
  for (const Rank member : others()) {
    answers[member] = ask_about_name<kClaimName>(runtime_, {member, std::nullopt}, name);
  }
  for (const auto& [member, answer] : answers) {
    try {
      if (take_result<bool>(answer)) {
        return member;
      }
    } catch (const PeerLostError&) {  // NOLINT(bugprone-empty-catch): its names have gone with it.
    }
  }
  return std::nullopt;
}

bool NameService::objects_to(Rank claimant, const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto found = own_.find(name);
  if (found == own_.end()) {
    return false;
  }
  if (found->second.serial != 0 || members_.own_rank() < claimant) {
    return true;
  }
  found->second.rival = claimant;
  return false;
}

void NameService::unpublish(const std::string& name) {
  runtime_.check_running();
  std::unique_lock lock(mutex_);
  const auto found = own_.find(name);
  if (found == own_.end() || found->second.serial == 0) {
    throw UsageError(runtime_.name() + " has not published " + quoted_name(name));
  }
  const auto entry = own_.extract(found);
  hints_.erase({name, members_.own_rank()});
  lock.unlock();
  tell_all({name, entry.mapped().serial, false});
  label_queue(entry.mapped().publication, "");
}

std::optional<Publication> NameService::find_own(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = own_.find(name);
  return found == own_.end() || found->second.serial == 0
             ? std::nullopt
             : std::optional(found->second.publication);
}

Publication NameService::lookup(const std::string& name, Duration timeout) {
  check_name(name);
  const Deadline deadline = deadline_after(timeout);
  std::unique_lock lock(mutex_);
  for (;;) {
    const auto found = hints_.lower_bound({name, 0});
    if (found == hints_.end() || found->first.first != name) {
      if (wait_for_change(lock, deadline)) {
        continue;
      }
      throw TimeoutError("timed out after " + to_text(timeout) + " on " + runtime_.name() +
                         ", waiting for a worker to publish " + quoted_name(name));
    }
    const auto [hint, serial] = *found;
    lock.unlock();
    try {
      if (auto publication = take_result<std::optional<Publication>>(
              ask_about_name<kFindName>(runtime_, {hint.second, time_until(deadline)}, name))) {
        return std::move(*publication);
      }
    } catch (const PeerLostError&) {  // NOLINT(bugprone-empty-catch): another may publish it.
    }
    lock.lock();
    if (const auto stale = hints_.find(hint); stale != hints_.end() && stale->second == serial) {
      hints_.erase(stale);
    }
  }
}

WorkerInfo NameService::wait_for_worker(const std::string& name, Duration timeout) {
  check_worker_name(name);
  const Deadline deadline = deadline_after(timeout);
  if (!members_.dynamic()) {
    const Rank rank = members_.find(name);
    if (!members_.takes_calls(rank)) {
      throw PeerLostError(members_.describe_loss(rank), name);
    }
    return members_.info(rank);
  }
  std::unique_lock lock(mutex_);
  for (;;) {
    if (const auto rank = members_.look_up(name); rank && members_.takes_calls(*rank)) {
      return members_.info(*rank);
    }
    if (!wait_for_change(lock, deadline)) {
      throw TimeoutError("timed out after " + to_text(timeout) + " on " + runtime_.name() +
                             ", waiting for " + name + " to join",
                         name);
    }
  }
}

bool NameService::wait_for_change(std::unique_lock<std::mutex>& lock, Deadline deadline) {
  runtime_.check_running();
  const FuturePtr change = change_;
  lock.unlock();
  const bool has_changed = change->wait_until(deadline);
  if (runtime_.stopped()) {
    throw CancelledError(runtime_.name() + " stopped during the wait");
  }
  lock.lock();
  return has_changed;
}

void NameService::announce_change(std::unique_lock<std::mutex>& lock) {
  const FuturePtr change = std::exchange(change_, std::make_shared<FutureState>());
  lock.unlock();
  change->set_value({});
}

std::vector<Rank> NameService::others() const {
  std::vector<Rank> ranks =
      members_.list(Membership::Standing::Introduced, Membership::Standing::Present);
  std::erase(ranks, members_.own_rank());
  return ranks;
}

void NameService::tell_all(const Notice& notice) {
  for (const Rank member : others()) {
    notices_.post(member, ServiceId::Names, pack(notice), Notices::Urgency::Now);
  }
}

void NameService::on_notice(Rank from, Reader& in) {
  auto [name, serial, is_published] = unpack<Notice>(in);
  const Hint hint{std::move(name), from};
  std::unique_lock lock(mutex_);
  if (is_published) {
    hints_[hint] = std::max(hints_[hint], serial);
    announce_change(lock);
  } else if (const auto found = hints_.find(hint);
             found != hints_.end() && found->second <= serial) {
    hints_.erase(found);
  }
}

void NameService::on_peer_joined(Rank peer) {
  std::vector<Notice> published;
  std::unique_lock lock(mutex_);
  for (const auto& [name, entry] : own_) {
    if (entry.serial != 0) {
      published.push_back({name, entry.serial, true});
    }
  }
  announce_change(lock);
  for (const Notice& notice : published) {
    notices_.post(peer, ServiceId::Names, pack(notice), Notices::Urgency::Now);
  }
}

void NameService::on_peer_lost(Rank peer) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(hints_, [&](const auto& hint) { return hint.first.second == peer; });
}

void NameService::on_stop() {
  std::unique_lock lock(mutex_);
  announce_change(lock);
}

// A claim that is under way still uses its entry, so only what the entries hold is let go.
void NameService::release() {
  std::vector<Publication> released;
  const std::scoped_lock lock(mutex_);
  for (auto& [name, entry] : own_) {
    released.push_back(std::move(entry.publication));
    entry.serial = 0;
  }
}

void NameService::add_stats(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, entry] : own_) {
    if (entry.serial != 0) {
      stats.names.push_back(name);
    }
  }
}

}  // namespace tensorcall::detail
