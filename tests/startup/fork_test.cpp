// What a forked child has of its parent's connections, and what it can do by itself.

#include <atomic>
#include <csignal>
#include <iostream>
#include <netinet/in.h>
#include <set>
#include <sys/prctl.h>

#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/log.h>
#include <tensorcall/monitor/trace.h>
#include <tensorcall/transport/bulk/buffer_pool.h>

#include "startup/process_group.h"
// The rest come after it, since they bring in Catch2.
#include "startup/backends.h"
#include "support/echo.h"
#include "support/expect.h"
#include "support/files.h"
#include "support/listeners.h"
#include "support/sanitized.h"
#include "support/spawn.h"
#include "support/support.h"
#include "support/variable.h"

namespace tensorcall::test {
namespace {

/// Runs `work` in a forked child, and returns its exit code. One that hangs is killed.
int in_child(const std::function<void()>& work) {
  const pid_t child = detail::check_call(::fork(), "fork");
  if (child == 0) {
    for (const int fatal : {SIGABRT, SIGSEGV}) {
      std::signal(fatal, SIG_DFL);  // Catch2's handler would report as if it were the parent.
    }
    ::alarm(kPatience.count());
    try {
      work();
    } catch (const std::exception& error) {
      std::cerr << "the child failed: " << error.what() << '\n';
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return exit_code_of(status);
}

/// The sockets that a process has open, as "socket:[inode]".
std::set<std::string> sockets_of(const std::string& process = "self") {
  std::set<std::string> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/" + process + "/fd")) {
    std::error_code closed;
    if (const std::string target = std::filesystem::read_symlink(entry, closed);
        target.starts_with("socket:")) {
      sockets.insert(target);
    }
  }
  return sockets;
}

/// A listener and both ends of a connection to it, made as a program would make its own.
class OwnSockets {
 public:
  OwnSockets() {
    sockaddr_in inet{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    auto* address = reinterpret_cast<sockaddr*>(&inet);
    socklen_t size = sizeof inet;
    expect(::bind(listener_.get(), address, size) == 0 && ::listen(listener_.get(), 1) == 0 &&
               ::getsockname(listener_.get(), address, &size) == 0 &&
               ::connect(client_.get(), address, size) == 0,
           "cannot connect");
    server_ = detail::Descriptor(::accept(listener_.get(), nullptr, nullptr));
  }

  bool carry_a_byte() const {
    char byte = 0;
    return ::write(client_.get(), "x", 1) == 1 && ::read(server_.get(), &byte, 1) == 1 &&
           byte == 'x';
  }

 private:
  detail::Descriptor listener_{::socket(AF_INET, SOCK_STREAM, 0)};
  detail::Descriptor client_{::socket(AF_INET, SOCK_STREAM, 0)};
  detail::Descriptor server_;
};

/// Returns the id of a child that does nothing until it is killed.
int64_t fork_idler() {
  const pid_t child = detail::check_call(::fork(), "fork");
  if (child == 0) {
    ::alarm(3 * kPatience.count());
    while (true) {
      ::pause();
    }
  }
  return child;
}

void end_process(int64_t process) {
  ::kill(static_cast<pid_t>(process), SIGKILL);
  ::waitpid(static_cast<pid_t>(process), nullptr, 0);
}

std::vector<detail::Endpoint> listeners_here() {
  return own_listeners();
}

bool is_free(const detail::Endpoint& endpoint) try {
  detail::listen_on(endpoint);
  detail::bind_datagram_socket(endpoint);
  return true;
} catch (const std::system_error&) {
  return false;
}

void serve_forks(Setup& worker) {
  worker.registry.add<&echo_with_note>().add<&fork_idler>().add<&listeners_here>();
  worker.options.heartbeat_timeout = 0s;  // Only a closed connection can show a death.
}

void needs_threads_after_fork() {
  if (kSanitized) {
    SKIP("a sanitizer's own locks do not survive the fork of a process with threads");
  }
}

}  // namespace

TEST_CASE("A child has the program's own sockets, and no socket or ring of an agent") {
  needs_threads_after_fork();
  const std::string backend = any_backend();
  const Variable variable("TENSORCALL_BACKEND", backend);
  const bool dynamic = GENERATE(false, true) && backend == "tensorpipe";
  CAPTURE(backend, dynamic);
  const OwnSockets own;
  const auto before = sockets_of();
  LocalCluster workers(2, [&](Setup& worker) {
    serve_forks(worker);
    if (dynamic) {
      make_dynamic(worker);  // Its store stays open.
    }
  });
  REQUIRE(eventually([&] { return workers[0].get_workers().size() == 2; }));
  REQUIRE(serves(workers[0], "worker1"));
  REQUIRE(serves(workers[0], "worker1", "", 1'000'000));

  SECTION("after fork") {
    const OwnSockets later;
    CHECK(in_child([&] {
            expect(sockets_of().size() == before.size() + 3, "it has other sockets");
            expect(own.carry_a_byte() && later.carry_a_byte(), "the program's sockets are broken");
            expect(read_file("/proc/self/maps").find("memfd:tensorcall") == std::string::npos,
                   "it has a ring");
          }) == 0);
  }
  SECTION("after posix_spawn, which runs no fork handlers") {
    std::vector<std::string> command{"sleep", "100"};
    pid_t child = 0;
    REQUIRE(::posix_spawnp(&child, "sleep", nullptr, nullptr, null_terminated(command).data(),
                           environ) == 0);
    CHECK(eventually([&] { return sockets_of(std::to_string(child)) == before; }, 10s));
    end_process(child);
  }
  CHECK(serves_megabytes(workers[1], "worker0"));
}

TEST_CASE("A worker's death is seen and its ports are free while its child lives") {
  needs_threads_after_fork();
  const Variable backend("TENSORCALL_BACKEND", any_backend());
  REQUIRE(::prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);  // The orphan becomes this process's to end.
  ProcessCluster cluster(2, serve_forks);
  REQUIRE(serves_megabytes(cluster.agent(), 1));
  const auto listeners = rpc_sync<&listeners_here>(1);
  const int64_t child = rpc_sync<&fork_idler>(1);
  const auto end_child = c10::make_scope_exit([&] { end_process(child); });

  cluster.kill(1);
  const auto answer = rpc_async<&listeners_here>(1);
  CHECK(eventually([&] { return answer.done(); }, 10s));
  CHECK(eventually([&] { return std::ranges::all_of(listeners, is_free); }, 10s));
  CHECK_FALSE(listeners.empty());
  REQUIRE(answer.done());
  CHECK_THROWS_AS(answer.get(), PeerLostError);
  CHECK(::waitpid(static_cast<pid_t>(child), nullptr, WNOHANG) == 0);
}

TEST_CASE("A child has no socket of a process group, and can drop the group") {
  needs_threads_after_fork();
  const auto before = sockets_of();
  const FreePort port;
  std::array<c10::intrusive_ptr<c10d::Backend>, 2> groups;
  in_parallel(2, [&](int rank) {
    groups.at(rank) = init_process_group(Setup(rank, 2, port.init_method()).options, kPatience);
  });
  CHECK(in_child([&] { expect(sockets_of() == before, "it has other sockets"); }) == 0);
  REQUIRE(in_child([&] { groups = {}; }) == 0);
  in_parallel(2, [&](int rank) {
    std::vector sum{at::ones({1})};
    groups.at(rank)->allreduce(sum)->wait();
    expect(sum[0].item<float>() == 2, "the all-reduce is wrong");
  });
}

// CTest runs this on both ranks of an MPI job.
TEST_CASE("A child that exits leaves its parent's MPI alone", "[.mpi]") {
  const auto group = init_process_group(Collectives::Mpi, {}, kPatience);
  if (group->getRank() == 0) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the child has one thread.
    CHECK(in_child([] { std::exit(0); }) == 0);
  }
  std::vector sum{at::ones({1})};
  group->allreduce(sum)->wait();
  CHECK(sum[0].item<float>() == 2);
}

TEST_CASE("A child can take the rank that its parent has, and records a trace of its own") {
  needs_threads_after_fork();
  const Variable backend("TENSORCALL_BACKEND", any_backend());
  const ScratchFolder folder;
  const auto serve_in = [&](const std::string& trace) {
    return [&, trace](Setup& worker) {
      serve_forks(worker);
      worker.options.init_method = "file://" + folder / "store";
      worker.options.trace = folder / trace;
    };
  };
  LocalCluster workers(2, serve_in("parent"));
  REQUIRE(serves(workers[0], 1));
  REQUIRE(in_child([&] {
            LocalCluster own(2, serve_in("child"));
            expect(serves(own[0], 1), "its call failed");
            own.finish();
          }) == 0);
  workers.finish();

  std::ostringstream timeline;
  const TraceSummary parent = merge_traces(folder / "parent", timeline);
  const TraceSummary child = merge_traces(folder / "child", timeline);
  CHECK(parent.job != child.job);
  CHECK(parent.notes.empty());
  CHECK(child.notes.empty());
  CHECK(parent.workers == 2);
  CHECK(child.workers == 2);
}

TEST_CASE("A child can log, sign and free tensors, whatever other threads did at the fork") {
  needs_threads_after_fork();
  constexpr size_t kBytes = 4096;
  const auto pool = std::make_shared<detail::BufferPool>(16 * kBytes);
  std::optional<detail::Blob> inherited = pool->allocate(kBytes);
  std::atomic<int> heard_from_child = 0;
  set_log_sink([&](const LogRecord& record) { heard_from_child += record.worker == "child"; });
  const auto restore_log = c10::make_scope_exit([] { set_log_sink({}); });
  const auto keep_doing = [](auto action) {
    return std::jthread([action](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        action();
      }
    });
  };
  const auto sign = [] { detail::Signer("token").sign(detail::random_nonce()); };
  const std::array others{keep_doing([] { detail::log_warning("parent", "busy"); }),
                          keep_doing([&] { pool->allocate(kBytes); }), keep_doing(sign)};

  for (int forks = 0; forks < 50; ++forks) {
    REQUIRE(in_child([&] {
              inherited.reset();
              sign();
              detail::log_warning("child", "here");
              set_log_sink({});
              expect(heard_from_child == 1, "the sink did not get its line");
            }) == 0);
  }
}

TEST_CASE("A child can sign, though threads that had signed were ending at the fork") {
  needs_threads_after_fork();
  const auto sign_on_new_thread = [] { std::jthread([] { detail::Signer("").sign("text"); }); };
  const auto keep_signing = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      sign_on_new_thread();
    }
  };
  const std::array others{std::jthread(keep_signing), std::jthread(keep_signing)};
  for (int forks = 0; forks < 300; ++forks) {
    REQUIRE(in_child(sign_on_new_thread) == 0);
  }
}

}  // namespace tensorcall::test
