#include <algorithm>
#include <typeinfo>
#include <utility>

#include <c10/util/Exception.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/text.h>

namespace tensorcall {

Error::Error(const std::string& what, std::string worker)
    : std::runtime_error(what), worker_(std::move(worker)) {}

RemoteError::RemoteError(const std::string& what, std::string worker, std::string type,
                         std::string message, std::optional<RootCause> root_cause)
    : Error(what, std::move(worker)),
      type_(std::move(type)),
      message_(std::move(message)),
      root_cause_(root_cause ? std::move(*root_cause)
                             : RootCause{this->worker(), type_, message_}) {}

namespace detail {

Failure Failure::thrown(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const RemoteError& e) {
    const auto* origin = dynamic_cast<const RemoteOrigin*>(&e);
    return {ErrorKind::Remote, e.what(), c10::demangle(typeid(RemoteError).name()), e.root_cause(),
            origin != nullptr ? origin->remote_failure.registered : std::nullopt};
  } catch (const RemoteOrigin& origin) {
    // This is a registered exception, which stays what it is however many callers pass it on.
    Failure failure = origin.remote_failure;
    if (!failure.root_cause) {
      failure.root_cause = {origin.remote_worker, failure.type, failure.message};
    }
    return failure;
  } catch (const c10::Error& e) {
    return {ErrorKind::Remote, e.what_without_backtrace(), c10::demangle(typeid(e).name())};
  } catch (const std::exception& e) {
    return {ErrorKind::Remote, e.what(), c10::demangle(typeid(e).name())};
  } catch (...) {
    return {ErrorKind::Remote, "it is not a std::exception", "an unknown type"};
  }
}

Failure Failure::raised(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const RemoteError& e) {
    Failure failure = thrown(error);
    failure.message = e.message();
    failure.type = e.type();
    return failure;
  } catch (const TimeoutError& e) {
    return {ErrorKind::Timeout, e.what()};
  } catch (const PeerLostError& e) {
    return {ErrorKind::PeerLost, e.what()};
  } catch (const CancelledError& e) {
    return {ErrorKind::Cancelled, e.what()};
  } catch (const OverloadedError& e) {
    return {ErrorKind::Overloaded, e.what()};
  } catch (const ProtocolError& e) {
    return {ErrorKind::Protocol, e.what()};
  } catch (const UsageError& e) {
    return {ErrorKind::Usage, e.what()};
  } catch (...) {
    return thrown(error);
  }
}

std::exception_ptr Failure::to_exception(const std::string& operation,
                                         const std::string& worker) const {
  const std::string subject = operation + " on " + worker;
  const std::string what = subject + " failed: " + message;
  switch (kind) {
    case ErrorKind::Remote:
      return std::make_exception_ptr(WithOrigin<RemoteError>(
          {subject + " threw " + type + ": " + message, worker, type, message, root_cause},
          {*this, worker}));
    case ErrorKind::Timeout:
      return std::make_exception_ptr(TimeoutError(what, worker));
    case ErrorKind::PeerLost:
      return std::make_exception_ptr(PeerLostError(what, worker));
    case ErrorKind::Cancelled:
      return std::make_exception_ptr(CancelledError(what, worker));
    case ErrorKind::Overloaded:
      return std::make_exception_ptr(OverloadedError(what, worker));
    case ErrorKind::Usage:
      return std::make_exception_ptr(UsageError(what, worker));
    case ErrorKind::Protocol:
      break;
  }
  return std::make_exception_ptr(ProtocolError(what, worker));
}

void Failure::shorten(size_t bytes) {
  const auto cut = [](std::string& text, size_t size) { text.resize(std::min(text.size(), size)); };
  cut(message, bytes / 2);
  cut(type, bytes / 16);
  if (root_cause) {
    cut(root_cause->message, bytes / 8);
    cut(root_cause->type, bytes / 16);
  }
  if (registered && registered->type.size() + registered->content.size() > bytes / 8) {
    registered.reset();
  }
}

}  // namespace detail

std::string printable(const std::string& text) {
  std::string result;
  const auto at = [&](size_t index) {
    return static_cast<unsigned char>(index < text.size() ? text[index] : '\0');
  };
  const auto is_c1 = [](unsigned char byte) { return byte >= 0x80 && byte < 0xa0; };
  for (size_t i = 0; i < text.size(); ++i) {
    const unsigned char byte = at(i);
    // Terminals obey the C1 controls too, which in UTF-8 come after 0xc2.
    const bool starts_c1 = byte == 0xc2 && is_c1(at(i + 1));
    const bool ends_c1 =
        is_c1(byte) && (result.empty() || static_cast<unsigned char>(result.back()) < 0x80);
    if (byte < 0x20 || byte == 0x7f || starts_c1 || ends_c1) {
      result += "\\x" + detail::to_hex(byte);
    } else {
      result += text[i];
    }
  }
  return result;
}

}  // namespace tensorcall
