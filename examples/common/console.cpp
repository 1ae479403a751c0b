#include "common/console.h"

#include <iostream>
#include <string_view>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/variable.h"

namespace examples {
namespace {

constexpr auto kRedrawInterval = std::chrono::milliseconds(50);
constexpr int kLogWidth = 80;
constexpr std::string_view kEraseLine = "\r\x1b[K";

}  // namespace

Console::Console() : terminal_(::isatty(STDOUT_FILENO) != 0 && variable("TERM") != "dumb") {}

Console::~Console() {
  erase_status();
}

void Console::print(const std::string& text) {
  erase_status();
  std::cout << text + "\n" << std::flush;
}

void Console::show_status(const std::string& status) {
  const auto now = std::chrono::steady_clock::now();
  if (!terminal_ || (status_shown_ && now - status_drawn_at_ < kRedrawInterval)) {
    return;
  }
  std::cout << kEraseLine << status.substr(0, width()) << std::flush;
  status_shown_ = true;
  status_drawn_at_ = now;
}

int Console::width() const {
  winsize size{};
  const bool known = terminal_ && ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  // Some terminals wrap as soon as the last column is written.
  return (known ? size.ws_col : kLogWidth) - 1;
}

bool Console::shows_unicode() const {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const std::string locale = variable(name); !locale.empty()) {
      return terminal_ && (locale.ends_with("UTF-8") || locale.ends_with("utf8"));
    }
  }
  return false;
}

void Console::erase_status() {
  if (status_shown_) {
    std::cout << kEraseLine << std::flush;
    status_shown_ = false;
  }
}

}  // namespace examples
