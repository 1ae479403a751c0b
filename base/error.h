#pragma once

#include <cstdint>
#include <exception>
#include <optional>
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

/// The exception that a chain of failed calls began with.
struct RootCause {
  /// The worker on which the exception was thrown.
  std::string worker;
  std::string type;
  std::string message;
};

/// The handler threw. Its worker keeps serving.
class RemoteError : public Error {
 public:
  /// With no root cause given, the error is its own.
  RemoteError(const std::string& what, std::string worker, std::string type, std::string message,
              std::optional<RootCause> root_cause = {});

  /// The C++ type of what was thrown, such as "std::out_of_range".
  const std::string& type() const noexcept { return type_; }
  /// The text of what was thrown, unchanged.
  const std::string& message() const noexcept { return message_; }
  /// The first exception, if the handler only passed on the error of a call that it made.
  /// Otherwise this repeats `worker()`, `type()` and `message()`.
  const RootCause& root_cause() const noexcept { return root_cause_; }

 private:
  std::string type_;
  std::string message_;
  RootCause root_cause_;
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

/// The queue takes no more items, or has no more to give.
class QueueClosedError : public Error {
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

/// An exception of a registered type, encoded so that the caller can rebuild it.
struct EncodedException {
  std::string type;
  std::string content;
};

/// An error as it travels between workers.
struct Failure {
  ErrorKind kind = ErrorKind::Remote;
  std::string message;
  // The rest is for ErrorKind::Remote.
  std::string type = {};
  /// Set if the exception came out of a further call.
  std::optional<RootCause> root_cause = {};
  std::optional<EncodedException> registered = {};

  /// Describes something that user code threw.
  static Failure thrown(const std::exception_ptr& error);
  /// Like `thrown`, but the library's own errors keep their kind.
  static Failure raised(const std::exception_ptr& error);

  /// The exception for a caller whose `operation` on `worker` failed in this way.
  std::exception_ptr to_exception(const std::string& operation, const std::string& worker) const;
  /// Cuts the texts so that the encoded failure takes at most about `bytes`.
  void shorten(size_t bytes);
};

/// A second base of each exception that a handler caused. It keeps the original failure, so a
/// caller that lets the exception escape passes on more than the public members show.
struct RemoteOrigin {
  // These have names that the first base is unlikely to use.
  Failure remote_failure;
  std::string remote_worker;
};

template <class E>
struct WithOrigin final : E, RemoteOrigin {
  WithOrigin(E error, RemoteOrigin origin) : E(std::move(error)), RemoteOrigin(std::move(origin)) {}
};

}  // namespace detail
}  // namespace tensorcall
