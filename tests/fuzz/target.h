// A fuzz target: one entry point that both libFuzzer and the ordinary tests call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/base/error.h>

namespace tensorcall::fuzz {

/// Why an input was refused. Nothing if it was accepted.
using Refusal = std::optional<std::string>;

struct Target {
  std::string_view name;
  /// Any exception that leaves this is a finding.
  Refusal (*run)(std::string_view input);
  /// Inputs that are accepted, made by the library's own encoders.
  std::vector<std::string> (*seeds)();
};

Target hello_target();
Target frames_target();
Target records_target();
Target codecs_target();
Target safetensors_target();

/// Hands out the bytes of an input, and zeros once they are used up.
class Input {
 public:
  explicit Input(std::string_view bytes) : bytes_(bytes) {}

  std::string_view take(size_t size) {
    const std::string_view taken = bytes_.substr(0, size);
    bytes_.remove_prefix(taken.size());
    return taken;
  }
  uint8_t byte() { return bytes_.empty() ? 0 : static_cast<uint8_t>(take(1).front()); }
  std::string_view rest() { return take(bytes_.size()); }

 private:
  std::string_view bytes_;
};

inline void require(bool holds, const char* promise) {
  if (!holds) {
    throw std::logic_error(std::string("this does not hold: ") + promise);
  }
}

/// A ProtocolError is the one way in which bad input may end.
template <class F>
Refusal refusal_of(F action) {
  try {
    action();
    return std::nullopt;
  } catch (const ProtocolError& error) {
    return error.what();
  }
}

}  // namespace tensorcall::fuzz
