#pragma once

// Values in the form that C++ codecs give them. The package converts them, since it knows their
// types from the signatures, and these carry its bytes, tensors and references.

#include <variant>
#include <vector>

#include "values.h"

namespace tensorcall::python {

/// An item of a list that has only tensors in it takes one byte if those travel apart.
struct Padding {};

/// A value that is ready to be written, with no Python object in it.
struct Pieces {
  std::vector<std::variant<std::string, at::Tensor, RRef<Object>, Pickle, Padding>> list;
};

/// Takes a list of bytes, tensors, None for an undefined tensor, References, tuples from the
/// `dumps` hook, and Ellipsis for padding. This needs the GIL.
Pieces pieces_from(const py::list& list);

/// The decoder that leaves the reading to Python. Its value is the Reader.
detail::Value keep_reader(Reader& in);

/// A Reader in the hands of Python. Only a thread with the GIL may destroy it.
class Input {
 public:
  /// Shares the value of `keep_reader`.
  explicit Input(const detail::Value& kept) : in_(std::static_pointer_cast<Reader>(kept.object)) {}
  /// Python must not use it after the handler whose arguments these are has returned.
  explicit Input(Reader& arguments) : in_(std::shared_ptr<void>(), &arguments) {}
  Input(Input&&) noexcept = default;
  Input& operator=(Input&&) = delete;
  ~Input();

  Reader& reader() const { return *in_; }

 private:
  std::shared_ptr<Reader> in_;
};

}  // namespace tensorcall::python

template <>
struct tensorcall::Codec<tensorcall::python::Pieces> {
  static constexpr std::string_view name = "pieces";
  static void encode(Writer& out, const python::Pieces& pieces);
  static python::Pieces decode(Reader& in);
};
