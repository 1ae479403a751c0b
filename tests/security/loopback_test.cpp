// Where a job on one host listens.

#include <mutex>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <catch2/generators/catch_generators.hpp>

#include "security/workers.h"
#include "support/variable.h"

namespace {

struct {
  std::mutex mutex;
  std::vector<std::string> addresses;
} listened;

}  // namespace

// Stands in for the C library's, so that a listener is seen however briefly it lives, and whichever
// library opens it.
extern "C" int listen(int fd, int backlog) noexcept {
  const auto result = static_cast<int>(::syscall(SYS_listen, fd, backlog));
  int domain = 0;
  socklen_t size = sizeof domain;
  if (result == 0 && ::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 &&
      domain != AF_UNIX) {
    const tensorcall::detail::Descriptor copy(::dup(fd));
    const std::scoped_lock lock(listened.mutex);
    listened.addresses.push_back(tensorcall::detail::local_endpoint(copy).address);
  }
  return result;
}

namespace tensorcall::test::security {
namespace {

/// Runs a job of two workers, which listen `count` times.
void check_loopback_only(size_t count, const std::function<void(Setup&)>& configure) {
  const auto take = [] {
    const std::scoped_lock lock(listened.mutex);
    return std::exchange(listened.addresses, {});
  };
  take();
  {
    LocalCluster workers(2, [&](Setup& worker) {
      serve(worker);
      worker.options.token = "";
      worker.options.same_host_shortcuts = false;  // A pipe must not listen either.
      configure(worker);
    });
    CHECK(serves(workers[0], "worker1"));
    CHECK(serves(workers[1], "worker0"));
  }
  const std::vector<std::string> addresses = take();
  CHECK(addresses.size() == count);
  CHECK(addresses == std::vector<std::string>(addresses.size(), "127.0.0.1"));
}

}  // namespace

TEST_CASE("A job on one host needs no token, and only ever listens on loopback",
          "[authentication]") {
  const Backend backend = GENERATE(Backend::Auto, Backend::ProcessGroup);
  const size_t of_workers = 2;
  const ScratchFile file;

  SECTION("with a store on 127.0.0.1") {
    check_loopback_only(of_workers + 1, [&](Setup& worker) { worker.options.backend = backend; });
  }
  SECTION("with a store on localhost, even if it has a token") {
    check_loopback_only(of_workers + 1, [&](Setup& worker) {
      std::string& init_method = worker.options.init_method;
      init_method = "tcp://localhost" + init_method.substr(init_method.rfind(':'));
      worker.options.backend = backend;
      worker.options.token = "a token";
    });
  }
  SECTION("with a store file") {
    check_loopback_only(of_workers, [&](Setup& worker) {
      worker.options.backend = backend;
      worker.options.init_method = file.init_method();
    });
  }
  SECTION("with the variables of mpirun on one node") {
    const std::string folder = file.path();
    std::filesystem::create_directory(folder);
    const Variable world_size("OMPI_COMM_WORLD_SIZE", "2");
    const Variable local_size("OMPI_COMM_WORLD_LOCAL_SIZE", "2");
    const Variable server_folder("PMIX_SERVER_TMPDIR", folder);
    check_loopback_only(of_workers, [&](Setup& worker) {
      worker.options.backend = backend;
      worker.options.init_method = "env://";
    });
  }
}

#if TENSORCALL_WITH_TENSORPIPE
TEST_CASE("A dynamic group on one host needs no token, and only ever listens on loopback",
          "[authentication]") {
  const ScratchFile file;
  const bool with_file = GENERATE(false, true);
  check_loopback_only(with_file ? 2 : 3, [&](Setup& worker) {
    make_dynamic(worker);
    if (with_file) {
      worker.options.init_method = file.init_method();
    }
  });
}
#endif

}  // namespace tensorcall::test::security
