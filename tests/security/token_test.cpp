// Where the token, and a peer's text, must not turn up.

#include <iostream>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/base/log.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/wire/pack.h>

#include "security/workers.h"
#include "support/expect.h"

namespace tensorcall::test::security {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr const char* kToken = "a-token-that-nobody-may-see";
constexpr const char* kNote = "a-note-that-anybody-can-read";
constexpr int kNoNamespace = 77;

/// Gives this process a network of its own, which has only loopback.
bool enter_own_network() {
  if (::unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
    return false;
  }
  const detail::Descriptor socket(::socket(AF_INET, SOCK_DGRAM, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ);
  request.ifr_flags = IFF_UP;
  return ::ioctl(socket.get(), SIOCSIFFLAGS, &request) == 0;
}

void run_in_own_network(Process::Main main, const Process::Arguments& arguments) {
  const int code = Process(main, arguments).wait();
  if (code == kNoNamespace) {
    SKIP("a network namespace cannot be made here");
  }
  CHECK(code == 0);
}

/// Every packet of this network while `action` runs. Nothing if the system dropped one first.
std::optional<std::string> packets_during(const std::function<void()>& action) {
  const detail::Descriptor tap(
      detail::check_call(::socket(AF_PACKET, SOCK_RAW, htons(ETH_P_IP)), "open a packet socket"));
  const int room = 16 << 20;  // The system gives what it allows.
  ::setsockopt(tap.get(), SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
  std::string packets;
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      std::vector<char> packet(size_t{1} << 20U);
      for (bool last = false; !last;) {
        last = stop.stop_requested();
        for (pollfd watched{tap.get(), POLLIN, 0}; ::poll(&watched, 1, 10) == 1;) {
          packets.append(packet.data(),
                         std::max<ssize_t>(::recv(tap.get(), packet.data(), packet.size(), 0), 0));
        }
      }
    });
    action();
  }
  tpacket_stats counts{};
  socklen_t size = sizeof counts;
  detail::check_call(::getsockopt(tap.get(), SOL_PACKET, PACKET_STATISTICS, &counts, &size),
                     "count the packets");
  return counts.tp_drops == 0 ? std::optional(packets) : std::nullopt;
}

void set_up(Setup& worker, const std::string& group) {
  serve(worker);
  worker.options.token = kToken;
  worker.options.same_host_shortcuts = false;
  worker.options.backend = group == "process_group" ? Backend::ProcessGroup : Backend::Auto;
  if (group == "dynamic") {
    make_dynamic(worker);
  }
}

int watch_the_wire(const Process::Arguments& arguments) {
  if (!enter_own_network()) {
    return kNoNamespace;
  }
  const bool encrypts = arguments[1] == "encrypted";
  std::optional<std::string> packets;
  for (int attempt = 0; attempt < 10 && !packets; ++attempt) {
    packets = packets_during([&] {
      std::string place;
      LocalCluster workers(2, [&](Setup& worker) {
        set_up(worker, arguments[0]);
        worker.options.encrypt = encrypts;
        place = worker.options.init_method;
      });
      expect(serves(workers[0], "worker1", kNote), "the call failed");
      expect(query_status({.init_method = place, .token = kToken}).at(0).workers.size() == 2,
             "the status is wrong");
    });
  }
  expect(packets.has_value(), "each capture lost packets");
  // The large tensor that `serves` sends has these two numbers in a row.
  const std::string numbers = detail::pack(std::pair<int64_t, int64_t>(12'345, 12'346));
  const auto shows = [&](const std::string& text) {
    return packets->find(text) != std::string::npos;
  };
  expect(shows("tensorcall status"), "the status was not seen to be asked for");
  // The members of a dynamic group introduce themselves over their links.
  expect(!shows("worker1") || (!encrypts && arguments[0] == "dynamic"),
         "the store's records or the status could be read");
  expect(shows(kNote) != encrypts, "whether the call could be read is wrong");
  expect(shows(numbers) != encrypts, "whether the tensor could be read is wrong");
  expect(packets->find(kToken) == std::string::npos, "the token crossed the wire");
  return 0;
}

int start_beyond_loopback(const Process::Arguments& arguments) {
  if (!enter_own_network()) {
    return kNoNamespace;
  }
  for (const int rank : {0, 1}) {
    Setup worker(rank, 2, "tcp://192.0.2.1:29500");
    set_up(worker, arguments[0]);
    worker.options.token = "";
    worker.options.startup_timeout = 1s;
    const auto error = error_of<UsageError>([&] { worker.start().shutdown_now(); });
    expect(Mentions({"TENSORCALL_TOKEN", "TENSORCALL_ALLOW_UNAUTHENTICATED"}).match(error),
           error.what());
  }
  return 0;
}

#if TENSORCALL_WITH_TENSORPIPE
#define ANY_GROUP GENERATE(as<std::string>(), "fixed", "dynamic", "process_group")
#else
#define ANY_GROUP std::string("process_group")
#endif

}  // namespace

TEST_CASE(
    "A capture of all of a job's packets shows its calls only with encryption off, and never its "
    "token",
    "[authentication]") {
  const std::string group = ANY_GROUP;
  run_in_own_network(watch_the_wire, {group, GENERATE("encrypted", "plain")});
}

TEST_CASE("A store beyond loopback needs a token, and the error says how to give one",
          "[authentication]") {
  run_in_own_network(start_beyond_loopback, {ANY_GROUP});
}

TEST_CASE("No token is in a store file, a refusal or the log", "[authentication]") {
  const std::string group = ANY_GROUP;
  const ScratchFile file;
  const CapturedLog log;
  std::string refusal;
  {
    LocalCluster workers(2, [&](Setup& worker) {
      set_up(worker, group);
      worker.options.init_method = file.init_method();
    });
    Setup impostor(2, 3, file.init_method());
    set_up(impostor, group);
    impostor.options.token = std::string(kToken) + ", but another";
    impostor.options.startup_timeout = 300ms;
    refusal = error_of<Error>([&] { impostor.start().shutdown_now(); }).what();
    CHECK(serves(workers[0], "worker1"));
    CHECK(workers[0].get_workers().size() == 2);
  }
  CHECK_THAT(refusal, ContainsSubstring("another token"));
  CHECK_THAT(read_file(file.path()), ContainsSubstring("worker1"));
  CHECK_THAT(read_file(file.path()) + refusal + log.text(), !ContainsSubstring(kToken));
}

TEST_CASE("No text can end a line of the log or steer a terminal", "[stray_connections]") {
  const CapturedLog log;
  detail::log_warning("worker0", "a\n[tensorcall worker1] b\r\x1b[2J\x7f \xc2\x9b \x9b ā é");
  CHECK(log.text() == R"([tensorcall worker0] a\x0a[tensorcall worker1] b\x0d\x1b[2J\x7f )"
                      R"(\xc2\x9b \x9b ā é)"
                      "\n");
}

}  // namespace tensorcall::test::security
