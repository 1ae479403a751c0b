#pragma once

#include <filesystem>

#include <ATen/core/Tensor.h>

namespace mnist {

/// Reads an IDX file of unsigned bytes, gzipped or not, as a tensor of [count, item_shape...].
/// Throws, naming the file, if it is cut off, is damaged or holds anything else.
at::Tensor read_idx(const std::filesystem::path& path, at::IntArrayRef item_shape);

}  // namespace mnist
