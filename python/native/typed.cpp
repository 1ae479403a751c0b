#include "typed.h"

#include "module.h"
#include "torch_bridge.h"

namespace tensorcall {
namespace python {
namespace {

py::bytes read_bytes(const Input& input, size_t size) {
  const std::string_view bytes = input.reader().view(size);
  return {bytes.data(), bytes.size()};
}

py::object read_tensor(const Input& input) {
  at::Tensor tensor = without_gil([&] { return input.reader().read<at::Tensor>(); });
  return tensor.defined() ? as_received(std::move(tensor)) : py::none();
}

py::object read_reference(const Input& input) {
  auto ref = input.reader().read<RRef<Object>>();
  return ref.valid() ? py::cast(Reference(std::move(ref))) : py::none();
}

py::object read_pickle(const Input& input) {
  return loads(without_gil([&] { return input.reader().read<Pickle>(); }));
}

}  // namespace

Pieces pieces_from(const py::list& list) {
  Pieces pieces;
  for (const py::handle piece : list) {
    if (PyBytes_Check(piece.ptr())) {
      if (pieces.list.empty() || !std::holds_alternative<std::string>(pieces.list.back())) {
        pieces.list.emplace_back(std::string());
      }
      std::get<std::string>(pieces.list.back()) += piece.cast<std::string_view>();
    } else if (PyTuple_Check(piece.ptr())) {
      pieces.list.emplace_back(pickle_from(piece.cast<py::tuple>()));
    } else if (is_tensor(piece)) {
      pieces.list.emplace_back(to_send(piece));
    } else if (piece.is_none()) {
      pieces.list.emplace_back(at::Tensor());
    } else if (piece.is(py::ellipsis())) {
      pieces.list.emplace_back(Padding());
    } else {
      pieces.list.emplace_back(piece.cast<const Reference&>().ref());
    }
  }
  return pieces;
}

detail::Value keep_reader(Reader& in) {
  return detail::make_value<Reader>(std::move(in));
}

Input::~Input() {
  if (in_.use_count() != 0) {
    const WithoutGil released;
    in_.reset();
  }
}

void bind_typed(py::module_& module) {
  py::class_<Input>(module, "Input")
      .def("take", &read_bytes)
      .def("size", [](const Input& self) { return self.reader().read_size(); })
      .def("count", [](const Input& self, size_t each) { return self.reader().read_count(each); })
      .def("remaining", [](const Input& self) { return self.reader().remaining(); })
      .def("tensor", &read_tensor)
      .def("reference", &read_reference)
      .def("pickle", &read_pickle)
      .def("finish", [](const Input& self) { self.reader().finish(); });
}

}  // namespace python

void Codec<python::Pieces>::encode(Writer& out, const python::Pieces& pieces) {
  const auto write = [&]<class Piece>(const Piece& piece) {
    if constexpr (std::is_same_v<Piece, std::string>) {
      out.write_bytes(piece.data(), piece.size());
    } else if constexpr (!std::is_same_v<Piece, python::Padding>) {
      out.write(piece);
    } else if (out.collector() != nullptr) {
      out.write(uint8_t{0});
    }
  };
  for (const auto& piece : pieces.list) {
    std::visit(write, piece);
  }
}

python::Pieces Codec<python::Pieces>::decode(Reader& /*in*/) {
  Reader::fail("pieces can only be read as the type that they stand for");
}

}  // namespace tensorcall
