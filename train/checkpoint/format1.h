#pragma once

#include <memory>
#include <string_view>

#include <tensorcall/train/checkpoint/checkpoint.h>

namespace tensorcall::detail {

inline constexpr std::string_view kFormat1Magic = "TCALLCKP";

/// Opens a checkpoint of format version 1, which has no names, buffers, generators or values.
std::shared_ptr<const CheckpointReader> open_format1(InputFile file);

}  // namespace tensorcall::detail
