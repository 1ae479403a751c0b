#include "dist_mnist/data.h"

#include <algorithm>
#include <array>
#include <random>
#include <stdexcept>
#include <string_view>

#include <ATen/ops/empty.h>

#include "dist_mnist/idx.h"

namespace mnist {
namespace {

namespace fs = std::filesystem;

/// `stem` is as in "train-images", and `kind` as in "idx3-ubyte".
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  for (const fs::path& place : {folder, folder / "MNIST/raw", folder / "FashionMNIST/raw"}) {
    for (const char* separator : {"-", "."}) {
      for (const char* extension : {"", ".gz"}) {
        // Some archives unpack to a folder with the file's name.
        if (fs::path path = place / c10::str(stem, separator, kind, extension);
            fs::is_regular_file(path)) {
          return path;
        }
      }
    }
  }
  throw std::runtime_error(c10::str("found no ", stem, "-", kind, " or ", stem, ".", kind,
                                    ", gzipped or not, in ", folder, " or its MNIST/raw"));
}

Images read_images(const fs::path& folder, const std::string& part) {
  const fs::path pixels_file = find_file(folder, part + "-images", "idx3-ubyte");
  const fs::path labels_file = find_file(folder, part + "-labels", "idx1-ubyte");
  Images images{read_idx(pixels_file, {kSide, kSide}), read_idx(labels_file, {}).to(at::kLong)};
  if (images.pixels.size(0) != images.count()) {
    throw std::runtime_error(c10::str(pixels_file, " has ", images.pixels.size(0), " images, but ",
                                      labels_file, " has ", images.count(), " labels"));
  }
  if (const auto highest = images.labels.max().item<std::int64_t>(); highest >= kClasses) {
    throw std::runtime_error(
        c10::str(labels_file, " has the label ", highest, ", and labels go from 0 to 9"));
  }
  return images;
}

/// Where a stroke starts and ends, in a digit that is 1 wide and 2 high.
struct Segment {
  int left, top, right, bottom;
};

// From "a" to "g": clockwise from the top, and then the middle.
constexpr std::array<Segment, 7> kSegments{{{0, 0, 1, 0},
                                            {1, 0, 1, 1},
                                            {1, 1, 1, 2},
                                            {0, 2, 1, 2},
                                            {0, 1, 0, 2},
                                            {0, 0, 0, 1},
                                            {0, 1, 1, 1}}};
constexpr std::array<std::string_view, kClasses> kDigits{
    "abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"};

Images generate_images(std::int64_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  const auto between = [&](int low, int high) {
    return low + static_cast<int>(random() % (high - low + 1));
  };
  Images images{at::empty({count, kSide, kSide}, at::kByte), at::empty({count}, at::kLong)};
  for (std::int64_t i = 0; i < count; ++i) {
    std::uint8_t* const pixels = images.pixels.data_ptr<std::uint8_t>() + i * kSide * kSide;
    std::generate_n(pixels, kSide * kSide, [&] { return between(0, 100); });
    const int digit = between(0, kClasses - 1);
    const int width = between(7, 11);
    const int height = between(6, 9);
    const int left = between(5, 10);
    const int top = between(2, 7);
    for (const char name : kDigits[digit]) {
      const Segment& segment = kSegments[name - 'a'];
      for (int y = top + segment.top * height; y < top + segment.bottom * height + 2; ++y) {
        for (int x = left + segment.left * width; x < left + segment.right * width + 2; ++x) {
          pixels[y * kSide + x] = between(120, 255);
        }
      }
    }
    images.labels.data_ptr<std::int64_t>()[i] = digit;
  }
  return images;
}

}  // namespace

Data read_data(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    throw std::runtime_error(c10::str(folder, " is not a folder"));
  }
  return {read_images(folder, "train"), read_images(folder, "t10k"), folder.string()};
}

Data generate_data() {
  return {generate_images(8000, 1), generate_images(1000, 2), "a generator of noisy digits"};
}

Data find_data(const std::optional<fs::path>& folder, const fs::path& fallback) {
  if (folder) {
    return read_data(*folder);
  }
  if (!fs::exists(fallback)) {
    return generate_data();
  }
  Data data = read_data(fallback);
  data.source = "Fashion-MNIST in " + data.source;
  return data;
}

}  // namespace mnist
