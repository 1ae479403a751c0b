#pragma once

#include <string_view>

#include <tensorcall/wire/codecs.h>

namespace tensorcall {
namespace detail {

/// A tensor that the library sends between modules. It follows the device map if that has its
/// device, and otherwise goes by way of the CPU.
struct PortableTensor {
  at::Tensor tensor;
};

}  // namespace detail

template <>
struct Codec<detail::PortableTensor> {
  static constexpr std::string_view name = "portable_tensor";
  static void encode(Writer& out, const detail::PortableTensor& value) {
    out.send_unmapped_to_cpu();
    out.write(value.tensor);
  }
  static detail::PortableTensor decode(Reader& in) { return {in.read<at::Tensor>()}; }
};

}  // namespace tensorcall
