#pragma once

// A libtorch archive is a TorchScript module, and opening one in the usual way runs the code in it.
// These functions turn an archive into plain values, and build a new archive from such values.

#include <optional>
#include <string>
#include <string_view>

#include <ATen/core/ivalue.h>

namespace tensorcall::detail {

/// An archive as a value. Its keys are strings, and its values may be further archives.
c10::IValue make_archive_value(const c10::impl::GenericDict& items);
/// Empty if the value is no archive.
std::optional<c10::impl::GenericDict> archive_items(const c10::IValue& value);

// Both throw a std::runtime_error that gives the cause.

/// Reads the data of an archive, and never looks at its code.
c10::IValue archive_to_value(std::string_view bytes);
/// The archive has no code but the declarations of its keys.
std::string value_to_archive(const c10::IValue& value);

}  // namespace tensorcall::detail
