#include "common/output_file.h"

#include <cerrno>
#include <fcntl.h>
#include <random>
#include <stdexcept>
#include <string>
#include <system_error>
#include <unistd.h>

namespace examples {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path, const std::string& cause) {
  throw std::runtime_error("cannot write \"" + path.string() + "\": " + cause);
}

[[noreturn]] void fail_with_errno(const fs::path& path) {
  fail(path, std::generic_category().message(errno));
}

/// The file that a write to `path` replaces: a link's target, and never a device.
fs::path replaced_file(const fs::path& path) {
  if (!path.has_filename()) {
    fail(path, "it has no file name");
  }
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) {
    return fs::is_symlink(path, error) ? replaced_file(path.parent_path() / fs::read_symlink(path))
                                       : path;
  }
  if (error) {
    fail(path, error.message());
  }
  if (!fs::is_regular_file(status)) {
    fail(path, fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  }
  if (::access(path.c_str(), W_OK) != 0) {
    fail_with_errno(path);
  }
  return fs::canonical(path);
}

/// A new file beside the one that it is to replace. It is removed unless it is committed.
class Draft {
 public:
  explicit Draft(const fs::path& path)
      : target_(replaced_file(path)),
        draft_(target_.parent_path() / (".draft-" + std::to_string(std::random_device()()))),
        descriptor_(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) {
      fail_with_errno(target_);
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    ::close(descriptor_);
    ::unlink(draft_.c_str());
  }

  void commit(std::string_view contents) const {
    if (fs::exists(target_)) {
      fs::permissions(draft_, fs::status(target_).permissions());
    }
    while (!contents.empty()) {
      const ssize_t written = ::write(descriptor_, contents.data(), contents.size());
      if (written >= 0) {
        contents.remove_prefix(static_cast<std::size_t>(written));
      } else if (errno != EINTR) {
        fail_with_errno(target_);
      }
    }
    if (::fsync(descriptor_) != 0 || ::rename(draft_.c_str(), target_.c_str()) != 0) {
      fail_with_errno(target_);
    }
  }

 private:
  fs::path target_;
  fs::path draft_;
  int descriptor_;
};

}  // namespace

void check_writable(const fs::path& path) {
  const Draft probe(path);
}

void write_atomically(const fs::path& path, std::string_view contents) {
  Draft(path).commit(contents);
}

}  // namespace examples
