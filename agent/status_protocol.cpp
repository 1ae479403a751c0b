#include <sstream>

#include <tensorcall/agent/job_label.h>
#include <tensorcall/agent/status_protocol.h>
#include <tensorcall/transport/datagram.h>

namespace tensorcall::detail {
namespace {

constexpr std::string_view kStatusMagic = "tensorcall status";

Bytes statement_of(const StatusEnvelope& envelope) {
  return Bytes(kStatusMagic) + pack(envelope.direction) + envelope.content;
}

std::string local_status_prefix() {
  return "tensorcall/" + std::to_string(user_id()) + "/";
}

}  // namespace

bool StatusEnvelope::is_signed_by(const Signer& signer) const {
  return signer.verify(statement_of(*this), signature);
}

Bytes seal_status_envelope(StatusDirection direction, Bytes content, const Signer* signer) {
  StatusEnvelope envelope{kStatusVersion, direction, std::move(content)};
  if (signer != nullptr) {
    envelope.signature = signer->sign(statement_of(envelope));
  }
  Bytes datagram = Bytes(kStatusMagic) + pack(envelope);
  if (direction == StatusDirection::Question) {
    datagram.resize(kStatusDatagramBytes);
  }
  return datagram;
}

StatusEnvelope open_status_envelope(const Bytes& datagram, StatusDirection direction) {
  if (datagram.starts_with(kStatusMagic) &&
      (direction == StatusDirection::Answer || datagram.size() == kStatusDatagramBytes)) {
    Reader in(Message{{}, datagram.substr(kStatusMagic.size())});
    if (auto envelope = in.read<StatusEnvelope>(); envelope.direction == direction) {
      return envelope;
    }
  }
  Reader::fail("it is not about a worker's status");
}

std::string local_status_name(const std::string& job, const std::string& place, Rank id) {
  return local_status_prefix() + job_label(job) + " " + job_label(place) + " " +
         std::to_string(id) + " " + std::to_string(process_id());
}

std::vector<LocalWorker> find_local_workers() {
  const std::string prefix = local_status_prefix();
  std::vector<LocalWorker> workers;
  for (const std::string& name : local_socket_names(prefix)) {
    std::istringstream in(name.substr(prefix.size()));
    in.imbue(std::locale::classic());
    if (LocalWorker worker{name}; in >> worker.job >> worker.place >> worker.id >> worker.process) {
      workers.push_back(std::move(worker));
    }
  }
  return workers;
}

}  // namespace tensorcall::detail
