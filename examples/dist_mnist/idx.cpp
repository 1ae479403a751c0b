#include "dist_mnist/idx.h"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>
#include <zlib.h>

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

namespace mnist {
namespace {

constexpr std::int64_t kUnsignedBytesMagic = 0x0800;
constexpr std::size_t kChunkBytes = std::size_t{1} << 20U;

/// zlib reads a file that is not gzipped as it is.
class IdxFile {
 public:
  explicit IdxFile(const std::filesystem::path& path)
      : path_(path), file_(::gzopen(path.c_str(), "rb"), ::gzclose) {
    if (!file_) {
      fail(std::generic_category().message(errno));
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error("cannot read \"" + path_.string() + "\": " + cause);
  }

  /// It grows as it reads, so a wrong header cannot make it take much memory.
  std::vector<std::uint8_t> read_up_to(std::size_t count) {
    std::vector<std::uint8_t> bytes;
    for (int got = 1; got > 0 && bytes.size() < count;) {
      const std::size_t had = bytes.size();
      bytes.resize(std::min(count, had + kChunkBytes));
      got = ::gzread(file_.get(), &bytes[had], static_cast<unsigned>(bytes.size() - had));
      check_stream();
      bytes.resize(had + got);
    }
    return bytes;
  }

  std::int64_t read_number() {
    const std::vector<std::uint8_t> bytes = read_up_to(4);
    if (bytes.size() < 4) {
      fail("it is cut off in its header");
    }
    std::int64_t number = 0;
    for (const std::uint8_t byte : bytes) {
      number = 256 * number + byte;
    }
    return number;
  }

 private:
  void check_stream() const {
    int code = Z_OK;
    ::gzerror(file_.get(), &code);
    if (code == Z_ERRNO) {
      fail(std::generic_category().message(errno));
    } else if (code != Z_OK) {
      fail(code == Z_BUF_ERROR ? "it is cut off in its gzip stream" : "its gzip stream is damaged");
    }
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

at::Tensor read_idx(const std::filesystem::path& path, at::IntArrayRef item_shape) {
  IdxFile file(path);
  std::vector<std::int64_t> shape(item_shape.size() + 1);
  const std::int64_t wanted_magic = kUnsignedBytesMagic + std::ssize(shape);
  if (const std::int64_t magic = file.read_number(); magic != wanted_magic) {
    file.fail(c10::str("it is not an IDX file of ", item_shape.empty() ? "labels" : "images",
                       ": its magic number is ", magic, ", not ", wanted_magic));
  }
  std::ranges::generate(shape, [&] { return file.read_number(); });
  if (const auto found = at::IntArrayRef(shape).slice(1); found != item_shape) {
    file.fail(c10::str("its items have the shape ", found, ", not ", item_shape));
  }

  // Asking for one byte more also makes zlib check the stream's end.
  const auto size = static_cast<std::size_t>(c10::multiply_integers(shape));
  std::vector<std::uint8_t> bytes = file.read_up_to(size + 1);
  if (bytes.size() < size) {
    file.fail(c10::str("it is cut off after ", bytes.size(), " of ", size, " bytes of data"));
  } else if (bytes.size() > size) {
    file.fail(c10::str("it goes on after the ", shape[0], " items that its header lists"));
  } else if (size == 0) {
    file.fail("it has no items");
  }
  return at::from_blob(bytes.data(), shape, at::kByte).clone();
}

}  // namespace mnist
