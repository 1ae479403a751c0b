// Who gets into a job that has no token.

#include <future>
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/text.h>

#include "security/workers.h"
#include "support/expect.h"

namespace tensorcall::test::security {
namespace {

constexpr uid_t kNobody = 65534;
constexpr int kCannotChangeUser = 77;

/// The arguments are the init method, and whether the group is dynamic.
int try_to_join_as_nobody(const Process::Arguments& arguments) {
  if (::geteuid() == kNobody || ::setuid(kNobody) != 0) {
    return kCannotChangeUser;
  }
  Setup intruder(1, 2, arguments[0]);
  intruder.options.token = "";
  intruder.options.startup_timeout = 1s;
  if (arguments[1] == "dynamic") {
    make_dynamic(intruder);
  }
  const auto error = error_of<Error>([&] { intruder.start().shutdown_now(); });
  expect(Mentions({"another token"}).match(error), error.what());
  return 0;
}

}  // namespace

TEST_CASE("A job with no token admits only its own user", "[authentication]") {
  const bool dynamic = GENERATE(false, true) && TENSORCALL_WITH_TENSORPIPE;
  const FreePort port;
  const ScratchFile file;
  write_file(file.path(), "");
  for (const auto& path :
       {std::filesystem::path(file.path()), std::filesystem::path(file.path()).parent_path()}) {
    std::filesystem::permissions(path, std::filesystem::perms::all);
  }
  const std::string init_method = GENERATE(false, true) ? file.init_method() : port.init_method();
  const auto start = [&](int rank) {
    Setup worker(rank, 2, init_method);
    serve(worker);
    worker.options.token = "";
    if (dynamic) {
      make_dynamic(worker);
    }
    return worker.start();
  };
  auto leader = std::async(std::launch::async, start, 0);
  REQUIRE(eventually([&] {
    return read_file(file.path()).find("worker0") != std::string::npos ||
           detail::try_connecting({"127.0.0.1", static_cast<uint16_t>(port.number())});
  }));
  const int code =
      Process(try_to_join_as_nobody, {init_method, dynamic ? "dynamic" : "fixed"}).wait();
  Agent second = start(1);
  Agent first = leader.get();
  CHECK(serves(second, "worker0"));
  in_parallel(2, [&](int rank) { (rank == 0 ? first : second).shutdown(kPatience); });
  if (code == kCannotChangeUser) {
    SKIP("only root can run a process as another user");
  }
  CHECK(code == 0);
}

TEST_CASE("A short token is stretched by scrypt, with the parameters of the manual",
          "[authentication]") {
  // Python's hashlib.scrypt and hmac gave this signature.
  std::string signature;
  for (const char byte : detail::Signer("short").sign("statement")) {
    signature += detail::to_hex(static_cast<unsigned char>(byte));
  }
  CHECK(signature == "1fe3967e93a4cfcd9d34335d6f5a77d0f4f004ffb7fd36e93665bfb7f36a949f");
}

TEST_CASE("Workers that disagree on encryption say so", "[authentication]") {
  const Backend backend = GENERATE(Backend::Auto, Backend::ProcessGroup);
  const bool dynamic =
      GENERATE(false, true) && TENSORCALL_WITH_TENSORPIPE && backend == Backend::Auto;
  CHECK_FAILS(LocalCluster(2,
                           [&](Setup& worker) {
                             worker.options.backend = backend;
                             worker.options.encrypt = worker.rank == 0;
                             if (dynamic) {
                               make_dynamic(worker);
                             }
                           }),
              UsageError, "has encryption on", "TENSORCALL_ENCRYPT");
}

}  // namespace tensorcall::test::security
