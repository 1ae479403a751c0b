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
  return SharedFile(std::move(file), std::move(address), size);
}

std::optional<SharedFile> SharedFile::open(const Address& address) {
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
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0) {
    return std::nullopt;
  }
  return SharedFile(std::move(file), address, static_cast<size_t>(status.st_size));
}

bool SharedFile::reserve() const {
  return ::fallocate(descriptor(), 0, 0, static_cast<off_t>(size_)) == 0;
}

SharedFile::Mapping SharedFile::map(int flags) const {
  void* const memory = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor(), 0);
  return {memory == MAP_FAILED ? nullptr : memory, Unmap{size_}};
}

void SharedFile::Unmap::operator()(void* memory) const {
  ::munmap(memory, size);
}

}  // namespace tensorcall::detail
