#include <tensorcall/agent/telemetry/status_protocol.h>

namespace tensorcall::detail {
namespace {

constexpr std::string_view kStatusMagic = "tensorcall status";

Bytes statement_of(const StatusEnvelope& envelope) {
  return Bytes(kStatusMagic) + pack(envelope.direction) + envelope.content;
}

}  // namespace

bool StatusEnvelope::is_signed_by(const Signer& signer) const {
  return signer.verify(statement_of(*this), signature);
}

Bytes make_status_envelope(StatusDirection direction, Bytes content, const Signer* signer) {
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

}  // namespace tensorcall::detail
