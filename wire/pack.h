#pragma once

#include <utility>

#include <tensorcall/wire/codecs.h>

// These encode and decode the library's own small records, which hold no tensors or references.

namespace tensorcall::detail {

template <class T>
Bytes pack(const T& value) {
  Writer out;
  out.write(value);
  return std::move(out).take().body;
}

template <class T>
T unpack(Reader& in) {
  T value = in.read<T>();
  in.finish();
  return value;
}

template <class T>
T unpack(Bytes bytes) {
  Reader in(Message{{}, std::move(bytes)});
  return unpack<T>(in);
}

template <class Kind>
Header make_header(ServiceId service, Kind kind, uint64_t id = 0) {
  return {.service = service, .kind = static_cast<uint8_t>(kind), .id = id};
}

}  // namespace tensorcall::detail
