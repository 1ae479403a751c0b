#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include <tensorcall/wire/message.h>

namespace tensorcall::test {

/// The body depends on the id and on each byte's place, so a byte that goes astray shows.
inline detail::Message numbered_message(uint64_t id, size_t body_bytes) {
  detail::Message message{{.service = detail::ServiceId::Server, .id = id}};
  message.body.resize(body_bytes);
  char* const body = message.body.data();
  for (size_t at = 0; at < body_bytes; ++at) {
    body[at] = static_cast<char>((id + at) % 251);
  }
  return message;
}

/// Compares the ids, the bodies and the blobs' bytes, in order.
inline bool are_equal(const std::vector<detail::Message>& received,
                      const std::vector<detail::Message>& sent) {
  const auto bytes_of = [](const detail::Blob& blob) {
    return std::string_view(blob.data(), blob.size);
  };
  return std::ranges::equal(received, sent, [&](const auto& one, const auto& other) {
    return one.header.id == other.header.id && one.body == other.body &&
           std::ranges::equal(one.blobs, other.blobs, {}, bytes_of, bytes_of);
  });
}

}  // namespace tensorcall::test
