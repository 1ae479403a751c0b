#include <typeinfo>
#include <utility>

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <tensorcall/wire/error.h>
#include <tensorcall/wire/text.h>

namespace tensorcall {

Error::Error(const std::string& what, std::string worker)
    : std::runtime_error(what), worker_(std::move(worker)) {}

RemoteError::RemoteError(const std::string& what, std::string worker, std::string type,
                         std::string message)
    : Error(what, std::move(worker)), type_(std::move(type)), message_(std::move(message)) {}

namespace detail {

Failure Failure::thrown(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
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
    return {ErrorKind::Remote, e.message(), e.type()};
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
      return std::make_exception_ptr(
          RemoteError(subject + " threw " + type + ": " + message, worker, type, message));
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
