#pragma once

// The interfaces of TensorPipe whose headers libtorch does not install. The order of their virtual
// functions must be the one that libtorch was compiled with.

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include <tensorpipe/channel/context.h>
#include <tensorpipe/common/error.h>
#include <tensorpipe/transport/context.h>

// NOLINTBEGIN(readability-identifier-naming)
namespace tensorpipe {

/// These two are the bytes to read or to fill, in two parts of which the second may be empty.
struct NopReader {
  const void* data;
  size_t size;
  const void* more_data = nullptr;
  size_t more_size = 0;
};
struct NopWriter {
  void* data;
  size_t size;
  void* more_data = nullptr;
  size_t more_size = 0;
};

/// Its move constructor is not trivial, and so it is returned in memory and not in a register.
struct NopStatus {
  NopStatus(NopStatus&& other) noexcept : error(other.error) {}
  int error;
};

/// A record of TensorPipe's own protocol.
class AbstractNopHolder {
 public:
  virtual size_t getSize() const = 0;
  virtual NopStatus write(NopWriter& writer) const = 0;
  virtual NopStatus read(NopReader& reader) = 0;
  virtual ~AbstractNopHolder() = default;
};

class transport::Connection {
 public:
  using Done = std::function<void(const Error&)>;
  using Received = std::function<void(const Error&, const void* data, size_t size)>;

  virtual void read(Received received) = 0;
  virtual void read(void* to, size_t size, Received received) = 0;
  virtual void write(const void* from, size_t size, Done done) = 0;
  virtual void read(AbstractNopHolder& to, Done done) = 0;
  virtual void write(const AbstractNopHolder& from, Done done) = 0;
  virtual void setId(std::string id) = 0;
  virtual void close() = 0;
  virtual ~Connection() = default;
};

class transport::Listener {
 public:
  virtual void accept(std::function<void(const Error&, std::shared_ptr<Connection>)>) = 0;
  virtual std::string addr() const = 0;
  virtual void setId(std::string id) = 0;
  virtual void close() = 0;
  virtual ~Listener() = default;
};

class channel::Channel {
 public:
  using Done = std::function<void(const Error&)>;

  virtual void send(Buffer from, size_t size, Done done) = 0;
  virtual void recv(Buffer to, size_t size, Done done) = 0;
  virtual void setId(std::string id) = 0;
  virtual void close() = 0;
  virtual ~Channel() = default;
};

}  // namespace tensorpipe
// NOLINTEND(readability-identifier-naming)

namespace tensorcall::detail {

inline tensorpipe::Error make_pipe_error(std::string cause) {
  struct Text final : tensorpipe::BaseError {
    explicit Text(std::string cause) : text(std::move(cause)) {}
    std::string what() const override { return text; }
    std::string text;
  };
  return {std::make_shared<Text>(std::move(cause)), "tensorcall", 0};
}

}  // namespace tensorcall::detail
