#include <fcntl.h>
#include <filesystem>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utility>

#include <tensorcall/base/auth.h>
#include <tensorcall/transport/shared_file.h>

namespace tensorcall::detail {

std::optional<SharedFile> SharedFile::create(size_t size) {
  // Passing this limit raises a signal, which ends the process.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || size > limit.rlim_cur) {
    return std::nullopt;
  }
  const std::string name = "tensorcall-" + random_nonce();
  Descriptor file =
      open_withheld([&] { return ::memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return std::nullopt;
  }
  Address address{::getpid(), file.get(), name};
  return SharedFile(std::move(file), std::move(address));
}

std::optional<SharedFile> SharedFile::open(const Address& address, size_t least_size) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  // In another PID namespace that is some other process's file, which must not even be opened.
  if (std::error_code absent;
      std::filesystem::read_symlink(path, absent) != "/memfd:" + address.name + " (deleted)") {
    return std::nullopt;
  }
  Descriptor file = open_withheld([&] { return ::open(path.c_str(), O_RDWR | O_CLOEXEC); });
  // The system may have added seals of its own, as it does under vm.memfd_noexec.
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat status{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      std::cmp_less(status.st_size, least_size)) {
    return std::nullopt;
  }
  return SharedFile(std::move(file), address);
}

}  // namespace tensorcall::detail
