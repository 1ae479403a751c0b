#pragma once

#include <random>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/codecs.h>

namespace tensorcall::test {

template <class T>
detail::Message encode(const T& value, const Limits& limits = {}) {
  Writer out(limits);
  out.write(value);
  out.check_size();
  return std::move(out).take();
}

template <class T>
T decode(detail::Message message, const Limits& limits = {}) {
  Reader in(std::move(message), limits);
  T value = in.read<T>();
  in.finish();
  return value;
}

template <class T>
T round_trip(const T& value) {
  return decode<T>(encode(value));
}

inline int64_t below(std::mt19937_64& random, int64_t bound) {
  return static_cast<int64_t>(random() % static_cast<uint64_t>(bound));
}

/// Whether decoding ends in a ProtocolError. Any other exception escapes.
template <class T>
bool is_refused(const detail::Message& message) {
  try {
    decode<T>(message);
    return false;
  } catch (const ProtocolError&) {
    return true;
  }
}

inline detail::Message with_a_byte_changed(detail::Message message, std::mt19937_64& random) {
  message.body[random() % message.body.size()] = static_cast<char>(random());
  return message;
}

}  // namespace tensorcall::test
