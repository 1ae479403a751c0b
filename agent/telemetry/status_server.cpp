#include <algorithm>
#include <system_error>

#include <c10/util/thread_name.h>

#include <tensorcall/agent/telemetry/local_workers.h>
#include <tensorcall/agent/telemetry/status_server.h>
#include <tensorcall/transport/connection/tls.h>
#include <tensorcall/transport/rendezvous/group_store.h>

namespace tensorcall::detail {
namespace {

// So many may be asking at once.
constexpr size_t kMostSnapshots = 4;
// Of a dynamic group, the latest to have joined.
constexpr size_t kMostGoneMembers = 16;

}  // namespace

StatusServer::StatusServer(const Membership& members, std::string job,
                           const std::optional<GroupConfig>& group, Descriptor own_socket,
                           const Descriptor& store_reservation, Describe describe)
    : members_(members),
      job_(std::move(job)),
      place_(group ? group->store.to_string() : ""),
      describe_(std::move(describe)),
      signer_(group ? group->signer() : Signer("")) {
  sockets_.push_back(bind_local_socket(local_status_name(job_, place_, members.own_rank())));
  if (own_socket) {
    own_endpoint_ = local_endpoint(own_socket);
    sockets_.push_back(std::move(own_socket));
  }
  own_sockets_ = sockets_.size();
  if (group) {
    attend_meeting_place(*group, store_reservation);
  }
  thread_ = std::thread([this] { serve(); });
}

StatusServer::~StatusServer() {
  stop_thread();
}

void StatusServer::attend_meeting_place(const GroupConfig& group,
                                        const Descriptor& store_reservation) {
  if (!group.dynamic && members_.own_rank() != 0 && !group.store.is_file()) {
    return;
  }
  GroupConfig impatient = group;
  impatient.timeout = Duration(1);  // The worker is needed now, even if a name server has failed.
  GroupStore place(std::move(impatient));
  if (group.store.is_file()) {
    place.connect();
    place.update<StatusListing>(kStatusKey, [this](StatusListing& listing) {
      const size_t kept =
          std::exchange(listing.job, job_) == job_ ? StatusListing::kMostEndpoints - 1 : 0;
      listing.endpoints.resize(std::min(listing.endpoints.size(), kept));
      listing.endpoints.insert(listing.endpoints.begin(), own_endpoint_);
    });
    return;
  }
  if (store_reservation) {
    sockets_.push_back(duplicate(store_reservation));
  }
  // To other hosts, the store's name may mean the address that this worker listens on.
  std::vector<std::string> addresses;
  if (!store_reservation && (group.dynamic || group.store.is_persistent())) {
    addresses.push_back(place.server().address);
  }
  if (own_endpoint_.address != place.server().address && place.serves_every_interface()) {
    addresses.push_back(own_endpoint_.address);
  }
  for (const std::string& address : addresses) {
    try {
      place.require_token_for(address);
      sockets_.push_back(bind_datagram_socket({address, place.server().port}, /*shared=*/true));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is not ours to have.
    }
  }
}

void StatusServer::leave_meeting_place() {
  if (sockets_.size() == own_sockets_) {
    return;
  }
  stop_thread();
  sockets_.resize(own_sockets_);
  try {
    thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the stop must go on.
  }
}

void StatusServer::stop_thread() {
  if (thread_.joinable()) {
    wakeup_.notify();
    thread_.join();
    wakeup_.reset();
  }
}

void StatusServer::serve() {
  c10::setThreadName("tensorcall-stat");
  std::vector<const Descriptor*> watched{&wakeup_.descriptor()};
  for (const Descriptor& socket : sockets_) {
    watched.push_back(&socket);
  }
  while (true) {
    for (const size_t ready : wait_for_input(watched, kNoDeadline)) {
      if (ready == 0) {
        return;
      }
      try {
        if (const auto question = receive_datagram(*watched[ready], kStatusDatagramBytes)) {
          answer(*watched[ready], *question);
        }
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): stray bytes get nothing.
      }
    }
  }
}

void StatusServer::answer(const Descriptor& socket, const Datagram& datagram) {
  if (datagram.is_local && !datagram.is_from_this_user) {
    return;  // Refusals that it left unread would use up this socket's room for answers.
  }
  const StatusEnvelope envelope = open_status_envelope(datagram.bytes, StatusDirection::Question);
  StatusAnswer answer;
  if (envelope.version != kStatusVersion) {
    answer.verdict = StatusVerdict::OtherVersion;
  } else if (!datagram.is_local && !envelope.is_signed_by(signer_)) {
    answer.verdict = StatusVerdict::OtherToken;
  } else {
    const auto question = unpack<StatusQuestion>(envelope.content);
    if (question.nonce.size() > kLongestStatusNonce) {
      Reader::fail("its answer would be longer than it is");
    }
    const Bytes* report = find_snapshot(question, datagram.is_local);
    answer = {report == nullptr ? StatusVerdict::Forgotten : StatusVerdict::Page, question.nonce,
              question.offset};
    if (report != nullptr) {
      answer.total = report->size();
      answer.page = report->substr(question.offset, kStatusPageBytes);
    }
  }
  // A stranger gets no signature to test guesses against.
  const bool is_refused = answer.nonce.empty();
  reply_to(socket, datagram,
           make_status_envelope(StatusDirection::Answer, pack(answer),
                                is_refused || datagram.is_local ? nullptr : &signer_));
}

const Bytes* StatusServer::find_snapshot(const StatusQuestion& question, bool is_local) {
  const auto found = std::ranges::find(snapshots_, question.nonce, &Snapshot::nonce);
  if (found != snapshots_.end()) {
    return &found->report;
  }
  if (question.offset != 0) {
    return nullptr;
  }
  Bytes report = pack(make_report());
  if (!is_local) {
    report = Tls(signer_, Tls::Role::Server).answer_with(question.client_hello, report);
  }
  if (snapshots_.size() == kMostSnapshots) {
    snapshots_.pop_front();
  }
  snapshots_.push_back({question.nonce, std::move(report)});
  return &snapshots_.back().report;
}

StatusReport StatusServer::make_report() const {
  using Standing = Membership::Standing;
  StatusReport report{job_,        place_,      members_.dynamic(), members_.own_rank(),
                      host_name(), process_id()};
  describe_(report);
  std::vector<Rank> ranks = members_.list(Standing::Present, Standing::Lost);
  std::ranges::sort(ranks, std::greater());
  size_t gone = 0;
  for (const Rank rank : ranks) {
    const bool is_gone = !members_.takes_calls(rank);
    const WorkerInfo& worker = members_.info(rank);
    if (worker.rank >= 0 && (!is_gone || !members_.dynamic() || ++gone <= kMostGoneMembers)) {
      report.members.push_back(
          {rank, worker,
           rank == members_.own_rank() ? own_endpoint_ : members_.status_endpoint(rank),
           is_gone ? members_.describe_loss(rank) : "", is_gone && members_.has_left(rank)});
    }
  }
  return report;
}

}  // namespace tensorcall::detail
