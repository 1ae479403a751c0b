// Pictures of how far a run has come.
#pragma once

#include <string>
#include <vector>

namespace examples {

/// A learning curve. The vertical axis starts at 0, and lower values are drawn there.
struct Chart {
  struct Series {
    std::string name = {};
    std::vector<double> values = {};  ///< One for each step.
  };

  std::string title;
  std::string step_name;  ///< What the horizontal axis counts, such as "episode".
  Series trend;           ///< The figure that is to reach the target.
  Series detail = {};     ///< A noisier figure to draw behind the trend. It may be empty.
  double target = 0;
};

std::string to_svg(const Chart& chart);

/// The trend alone, in lines of at most `width` characters where that is possible.
std::string to_text(const Chart& chart, int width, bool unicode);

/// `progress_bar(120, 480)` is "[######------------------] 120 of 480".
std::string progress_bar(double value, double target);

}  // namespace examples
