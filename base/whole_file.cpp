#include <cerrno>
#include <cstdio>
#include <fcntl.h>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <unistd.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/system.h>
#include <tensorcall/base/whole_file.h>

namespace tensorcall::detail {
namespace {

namespace fs = std::filesystem;

void check_system_call(bool succeeded) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category());
  }
}

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode));
  check_system_call(file != nullptr);
  return file;
}

fs::file_status status_of_file(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::status_known(status)) {
    throw std::system_error(error);
  }
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    throw std::runtime_error(fs::is_directory(status) ? "it is a folder"
                                                      : "it is not a regular file");
  }
  return status;
}

/// Makes a rename outlast a power cut, on the file systems that can.
void sync_folder(const fs::path& folder) {
  if (const Descriptor opened{::open(folder.c_str(), O_RDONLY | O_CLOEXEC)}) {
    ::fsync(opened.get());
  }
}

/// The file that a write to `path` replaces: a link's target, and never a device.
fs::path replaced_file(const fs::path& path) {
  if (!path.has_filename()) {
    throw std::runtime_error("it has no file name");
  }
  if (fs::exists(status_of_file(path))) {
    check_system_call(::access(path.c_str(), W_OK) == 0);
  }
  fs::path target = fs::absolute(path);
  while (fs::is_symlink(target)) {
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

/// A new file beside the one that it is to replace. It is removed unless it is committed.
class TemporaryFile {
 public:
  explicit TemporaryFile(const fs::path& path)
      : target_(replaced_file(path)),
        path_(target_.parent_path() / (".draft-" + random_nonce())),
        file_(open_file(path_, "wbxe")) {}
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { ::unlink(path_.c_str()); }

  void commit(std::string_view contents) const {
    if (fs::exists(target_)) {
      fs::permissions(path_, fs::status(target_).permissions());
    }
    std::FILE* file = file_.get();
    check_system_call(std::fwrite(contents.data(), 1, contents.size(), file) == contents.size() &&
                      std::fflush(file) == 0 && ::fsync(::fileno(file)) == 0 &&
                      std::rename(path_.c_str(), target_.c_str()) == 0);
    sync_folder(target_.parent_path());
  }

 private:
  const fs::path target_;
  const fs::path path_;
  const File file_;
};

}  // namespace

std::string read_whole_file(const fs::path& path) {
  status_of_file(path);
  const auto file = open_file(path, "rbe");
  // Measured on the open file, since a writer may rename another over it.
  check_system_call(::fseeko(file.get(), 0, SEEK_END) == 0);
  const off_t size = ::ftello(file.get());
  check_system_call(size >= 0 && ::fseeko(file.get(), 0, SEEK_SET) == 0);
  std::string contents(static_cast<size_t>(size), '\0');
  contents.resize(std::fread(contents.data(), 1, contents.size(), file.get()));
  check_system_call(std::ferror(file.get()) == 0);
  return contents;
}

void replace_whole_file(const fs::path& path, std::string_view contents) {
  TemporaryFile(path).commit(contents);
}

void check_replaceable(const fs::path& path) {
  const TemporaryFile probe(path);
}

}  // namespace tensorcall::detail
