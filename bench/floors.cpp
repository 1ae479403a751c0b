// The least that an echo between two processes can cost: bare bytes, with no library in the way.

#include <arpa/inet.h>
#include <atomic>
#include <cstring>
#include <memory>
#include <netinet/tcp.h>
#include <string_view>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

namespace bench::floors {

/// One copy each way through shared memory, with both sides spinning.
Samples through_memory(std::int64_t size, Budget budget) {
  constexpr std::size_t kCacheLine = 64;
  const std::string payload = payload_of(size);
  const std::size_t mapped = kCacheLine + 2 * payload.size();
  void* memory = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(memory == MAP_FAILED ? -1 : 0, "mmap");
  const std::shared_ptr<void> unmap(memory, [mapped](void* start) { ::munmap(start, mapped); });
  auto& asked = *new (memory) std::atomic<bool>(false);
  char* request = static_cast<char*>(memory) + kCacheLine;
  char* reply = request + size;

  const Fork server([&] {
    while (true) {
      if (asked.load(std::memory_order_acquire)) {
        std::memcpy(reply, request, size);
        asked.store(false, std::memory_order_release);
      }
    }
  });
  const auto echo = [&] {
    payload.copy(request, payload.size());
    asked.store(true, std::memory_order_release);
    while (asked.load(std::memory_order_acquire)) {
    }
    return std::string_view(reply, size);
  };
  return measure(budget, echo, [&](std::string_view result) { return result == payload; });
}

class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(checked(descriptor, "socket")) {
    const int on = 1;
    checked(::setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { ::close(descriptor_); }

  int get() const { return descriptor_; }

  void send(const std::string& bytes, int flags) const {
    move_all(bytes.size(), [&](std::size_t done) {
      return ::send(descriptor_, &bytes[done], bytes.size() - done, flags | MSG_NOSIGNAL);
    });
  }

  void receive(std::string& bytes, int flags) const {
    move_all(bytes.size(), [&](std::size_t done) {
      return ::recv(descriptor_, &bytes[done], bytes.size() - done, flags);
    });
  }

 private:
  template <typename Step>
  static void move_all(std::size_t size, const Step& step) {
    for (std::size_t done = 0; done < size;) {
      const ssize_t moved = step(done);
      if (moved == 0) {
        throw std::runtime_error("the connection closed");
      }
      done += moved < 0 && errno == EAGAIN ? 0 : checked(moved, "send or recv");
    }
  }

  int descriptor_;
};

/// TCP on loopback, into reused buffers. With MSG_DONTWAIT both sides spin.
template <int Flags>
Samples through_socket(std::int64_t size, Budget budget) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const Socket listener(::socket(AF_INET, SOCK_STREAM, 0));
  checked(::bind(listener.get(), name, length), "bind");
  checked(::listen(listener.get(), 1), "listen");
  checked(::getsockname(listener.get(), name, &length), "getsockname");
  const Socket callee(::socket(AF_INET, SOCK_STREAM, 0));
  checked(::connect(callee.get(), name, length), "connect");

  std::string received(size, '\0');
  const Fork server([&] {
    const Socket caller(::accept(listener.get(), nullptr, nullptr));
    while (true) {
      caller.receive(received, Flags);
      caller.send(received, Flags);
    }
  });
  const std::string payload = payload_of(size);
  const auto echo = [&] {
    callee.send(payload, Flags);
    callee.receive(received, Flags);
    return std::string_view(received);
  };
  return measure(budget, echo, [&](std::string_view result) { return result == payload; });
}

}  // namespace bench::floors

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, [](const bench::Job& job) {
    using namespace bench::floors;
    const bench::Kinds variants{{"memcpy", through_memory},
                                {"spinning-socket", through_socket<MSG_DONTWAIT>},
                                {"blocking-socket", through_socket<0>}};
    if (!variants.contains(job.variant)) {
      throw std::invalid_argument("--variant is memcpy, spinning-socket or blocking-socket");
    }
    job.run({{"round_trip", variants.at(job.variant)}});
  });
}
