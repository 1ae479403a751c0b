#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

namespace tensorcall {

/// The base of every error that tensorcall raises.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& what, std::string worker = {});

  /// The worker that the error is about. Empty if it is about none.
  const std::string& worker() const noexcept { return worker_; }

 private:
  std::string worker_;
};

/// The handler threw. Its worker keeps serving.
class RemoteError : public Error {
 public:
  RemoteError(const std::string& what, std::string worker, std::string type, std::string message);

  /// The C++ type of what was thrown, such as "std::out_of_range".
  const std::string& type() const noexcept { return type_; }
  /// Its text, unchanged.
  const std::string& message() const noexcept { return message_; }

 private:
  std::string type_;
  std::string message_;
};

/// The deadline passed. The work may or may not have run.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// The worker died, left or cannot be reached.
class PeerLostError : public Error {
 public:
  using Error::Error;
};

/// The work was given up, usually because a worker stopped.
class CancelledError : public Error {
 public:
  using Error::Error;
};

/// The worker has no room for the work. It did not run.
class OverloadedError : public Error {
 public:
  using Error::Error;
};

/// The two sides disagree: an unknown function, another signature or a bad message.
class ProtocolError : public Error {
 public:
  using Error::Error;
};

/// The program asked for something that cannot be done.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Makes text from a peer safe to print: control characters become escapes such as \x1b.
std::string printable(const std::string& text);

namespace detail {

enum class ErrorKind : uint8_t {
  Remote,
  Timeout,
  PeerLost,
  Cancelled,
  Overloaded,
  Protocol,
  Usage
};

/// An error as it travels between workers.
struct Failure {
  ErrorKind kind = ErrorKind::Remote;
  std::string message;
  std::string type = {};  // Of the exception, for ErrorKind::Remote.

  /// Describes something that user code threw.
  static Failure thrown(const std::exception_ptr& error);
  /// Like `thrown`, but the library's own errors keep their kind.
  static Failure raised(const std::exception_ptr& error);

  /// The exception for a caller whose `operation` on `worker` failed in this way.
  std::exception_ptr to_exception(const std::string& operation, const std::string& worker) const;
};

}  // namespace detail
}  // namespace tensorcall
