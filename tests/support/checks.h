#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers.hpp>
#include <catch2/matchers/catch_matchers_templated.hpp>

#include "support/patience.h"

namespace tensorcall::test {

/// Matches an exception whose text has all the given parts.
class Mentions : public Catch::Matchers::MatcherGenericBase {
 public:
  Mentions(std::initializer_list<std::string> parts) : parts_(parts) {}

  bool match(const std::exception& error) const {
    const std::string text = error.what();
    return std::ranges::all_of(
        parts_, [&](const std::string& part) { return text.find(part) != std::string::npos; });
  }

  std::string describe() const override { return "mentions " + Catch::Detail::stringify(parts_); }

 private:
  std::vector<std::string> parts_;
};

/// The `E` that `action` throws. The test ends in failure if it throws none.
template <class E, class F>
E error_of(F action) {
  try {
    action();
  } catch (const E& error) {
    return error;
  }
  throw std::logic_error("an error was expected, and none was thrown");
}

}  // namespace tensorcall::test

/// Checks that the expression throws that type, with each of the given parts in its text.
#define CHECK_FAILS(expression, Type, ...) \
  CHECK_THROWS_MATCHES(expression, Type, (::tensorcall::test::Mentions{__VA_ARGS__}))
