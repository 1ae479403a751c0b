#pragma once

#include <memory>

#include <tensorcall/coordination/stream.h>

#include "gil.h"

namespace tensorcall::python {

/// In a handler, and without the GIL: serves the values of one of the package's producers.
detail::Value serve_generator(Held producer);

/// What a Python Stream holds. Its methods, and its destructor, need the GIL.
class StreamReader {
 public:
  explicit StreamReader(detail::StreamHandle stream) : stream_(std::move(stream)) {}
  StreamReader(StreamReader&&) noexcept = default;
  StreamReader& operator=(StreamReader&&) = delete;
  ~StreamReader();

  detail::StreamSource& source() const { return stream_.source(); }

 private:
  detail::StreamHandle stream_;
};

}  // namespace tensorcall::python
