#include <cerrno>
#include <cstdio>
#include <fcntl.h>
#include <stdexcept>
#include <sys/file.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/text.h>
#include <tensorcall/base/whole_file.h>

namespace tensorcall::detail {
namespace {

namespace fs = std::filesystem;

void check_system_call(bool succeeded) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category());
  }
}

Descriptor open_file(const fs::path& path, int flags) {
  Descriptor file(::open(path.c_str(), flags | O_CLOEXEC, 0666));
  check_system_call(static_cast<bool>(file));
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

/// How the names of a file's drafts begin. The file's own name may be too long to be a part of it.
std::string draft_prefix(const fs::path& target) {
  return ".draft-" + std::to_string(stable_hash(target.filename().string())) + "-";
}

}  // namespace

InputFile::InputFile(const fs::path& path) {
  status_of_file(path);
  file_ = open_file(path, O_RDONLY);
  struct stat status{};
  check_system_call(::fstat(file_.get(), &status) == 0);
  size_ = static_cast<uint64_t>(status.st_size);
}

void InputFile::read(uint64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    check_system_call(count >= 0 || errno == EINTR);
    if (count == 0) {
      throw std::runtime_error("it was cut off while it was open");
    }
    if (count > 0) {
      bytes = bytes.subspan(static_cast<size_t>(count));
      offset += static_cast<uint64_t>(count);
    }
  }
}

TemporaryFile::TemporaryFile(const fs::path& path)
    : target_(replaced_file(path)),
      path_(target_.parent_path() / (draft_prefix(target_) + random_nonce())),
      file_(open_file(path_, O_WRONLY | O_CREAT | O_EXCL)) {
  // The lock tells `remove_abandoned` that the writer lives. Where the file system has no locks,
  // that function cannot take one either, and removes nothing.
  ::flock(file_.get(), LOCK_EX | LOCK_NB);
  // The permissions are copied before the first byte, since the contents may be private. A file
  // system that refuses this has no permissions to keep.
  if (struct stat status{}; ::stat(target_.c_str(), &status) == 0) {
    ::fchmod(file_.get(), status.st_mode & ALLPERMS);
  }
}

TemporaryFile::~TemporaryFile() {
  ::unlink(path_.c_str());
}

void TemporaryFile::remove_abandoned() const {
  const std::string prefix = draft_prefix(target_);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_.parent_path(), ignored)) {
    const fs::path& other = entry.path();
    // An empty draft may be one whose writer is just about to lock it.
    if (other != path_ && other.filename().string().starts_with(prefix) &&
        entry.is_regular_file(ignored) && entry.file_size(ignored) > 0) {
      const Descriptor file(::open(other.c_str(), O_WRONLY | O_CLOEXEC));
      if (file && ::flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
        ::unlink(other.c_str());
      }
    }
  }
}

void TemporaryFile::write(uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    check_system_call(count >= 0 || errno == EINTR);
    if (count > 0) {
      bytes.remove_prefix(static_cast<size_t>(count));
      offset += static_cast<uint64_t>(count);
    }
  }
}

void TemporaryFile::commit() const {
  check_system_call(::fsync(file_.get()) == 0 && std::rename(path_.c_str(), target_.c_str()) == 0);
  sync_folder(target_.parent_path());
}

std::string read_whole_file(const fs::path& path) {
  const InputFile file(path);
  std::string contents(file.size(), '\0');
  file.read(0, contents);
  return contents;
}

void replace_whole_file(const fs::path& path, std::string_view contents) {
  const TemporaryFile draft(path);
  draft.write(0, contents);
  draft.commit();
}

void check_replaceable(const fs::path& path) {
  const TemporaryFile probe(path);
}

}  // namespace tensorcall::detail
