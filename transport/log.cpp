#include <iostream>

#include <tensorcall/transport/log.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

void log_warning(const std::string& worker, const std::string& text) {
  std::cerr << "[tensorcall " + worker + "] " + printable(text) + "\n";
}

}  // namespace tensorcall::detail
