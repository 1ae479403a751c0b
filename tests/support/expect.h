#pragma once

#include <stdexcept>
#include <string>

namespace tensorcall::test {

/// A check for threads and processes in which Catch2's do not work.
inline void expect(bool holds, const std::string& otherwise) {
  if (!holds) {
    throw std::logic_error(otherwise);
  }
}

}  // namespace tensorcall::test
