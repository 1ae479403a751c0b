#include <cerrno>
#include <cstdio>
#include <fcntl.h>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <unistd.h>

#include <c10/util/ScopeExit.h>

#include <tensorcall/train/whole_file.h>
#include <tensorcall/transport/auth.h>

namespace tensorcall::detail {
namespace {

namespace fs = std::filesystem;

void check_system_call(bool succeeded) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category());
  }
}

auto open_file(const fs::path& path, const char* mode) {
  const auto close = [](std::FILE* file) { static_cast<void>(std::fclose(file)); };
  std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), mode), close);
  check_system_call(file != nullptr);
  return file;
}

fs::file_status status_of_file(const fs::path& path) {
  const fs::file_status status = fs::status(path);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    throw std::runtime_error(fs::is_directory(status) ? "it is a folder"
                                                      : "it is not a regular file");
  }
  return status;
}

/// Makes a rename outlast a power cut, on the file systems that can.
void sync_folder(const fs::path& folder) {
  if (const int descriptor = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC); descriptor >= 0) {
    ::fsync(descriptor);
    ::close(descriptor);
  }
}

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
  if (!path.has_filename()) {
    throw std::runtime_error("it has no file name");
  }
  const fs::file_status replaced = status_of_file(path);
  fs::path target = fs::absolute(path);
  while (fs::is_symlink(target)) {
    target = target.parent_path() / fs::read_symlink(target);
  }
  const fs::path draft = target.parent_path() / (".checkpoint-" + random_nonce());
  const auto file = open_file(draft, "wbxe");
  const auto remove_draft = c10::make_scope_exit([&] { ::unlink(draft.c_str()); });
  if (fs::exists(replaced)) {
    fs::permissions(draft, replaced.permissions());
  }
  check_system_call(std::fwrite(contents.data(), 1, contents.size(), file.get()) ==
                        contents.size() &&
                    std::fflush(file.get()) == 0 && ::fsync(::fileno(file.get())) == 0 &&
                    std::rename(draft.c_str(), target.c_str()) == 0);
  sync_folder(target.parent_path());
}

}  // namespace tensorcall::detail
