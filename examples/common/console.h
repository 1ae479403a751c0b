#pragma once

#include <chrono>
#include <string>

namespace examples {

/// Standard output. On a terminal it keeps a status line under the printed ones.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  /// Prints `text` and a newline, at once.
  void print(const std::string& text);

  /// Replaces the status line, which is ASCII, unless it was just drawn. A log does not get it.
  void show_status(const std::string& status);

  /// How many characters fit on a line without wrapping.
  [[nodiscard]] int width() const;

  /// Whether this is a terminal that shows UTF-8.
  [[nodiscard]] bool shows_unicode() const;

 private:
  void erase_status();

  bool terminal_;
  bool status_shown_ = false;
  std::chrono::steady_clock::time_point status_drawn_at_;
};

}  // namespace examples
