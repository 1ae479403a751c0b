#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include <tensorcall/base/environment.h>

namespace tensorcall::test {

// NOLINTBEGIN(concurrency-mt-unsafe)

/// Sets an environment variable while it lives. No agent may be starting when it comes or goes.
class Variable {
 public:
  Variable(const char* name, const std::string& value)
      : name_(name), before_(detail::env_string(name)) {
    ::setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() {
    if (before_) {
      ::setenv(name_, before_->c_str(), 1);
    } else {
      ::unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace tensorcall::test
