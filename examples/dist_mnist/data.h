#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

namespace mnist {

inline constexpr std::int64_t kSide = 28;
inline constexpr std::int64_t kClasses = 10;

/// Where Debian's package dataset-fashion-mnist puts its files.
inline constexpr const char* kDebianFolder = "/usr/share/datasets/fashion-mnist";

struct Images {
  at::Tensor pixels;  ///< [count, kSide, kSide] bytes
  at::Tensor labels;  ///< [count] longs

  [[nodiscard]] std::int64_t count() const { return labels.size(0); }
  [[nodiscard]] Images to(c10::Device device) const {
    return {pixels.to(device), labels.to(device)};
  }
};

struct Data {
  Images training;
  Images test;
  /// As in "images from ...".
  std::string source;
};

/// Reads the four IDX files of MNIST, or of a set in its format, under any of their usual names.
Data read_data(const std::filesystem::path& folder);

/// Noisy seven-segment digits of any size and place. Every call gives the same.
Data generate_data();

/// The given folder's data, or with none `fallback`'s if that exists, or else generated data.
Data find_data(const std::optional<std::filesystem::path>& folder,
               const std::filesystem::path& fallback = kDebianFolder);

}  // namespace mnist
