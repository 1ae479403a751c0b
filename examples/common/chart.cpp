#include "common/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <locale>
#include <sstream>
#include <string_view>

#include "common/text.h"

namespace examples {
namespace {

constexpr int kValueTicks = 5;

/// The top of the vertical axis, which covers the target and all values in ticks of one digit and
/// then zeros.
std::int64_t top_of(const Chart& chart) {
  double highest = std::max(chart.target, 1.0);
  for (const Chart::Series* series : {&chart.trend, &chart.detail}) {
    for (const double value : series->values) {
      highest = std::max(highest, value);
    }
  }
  const double tick = highest / kValueTicks;
  const double power = std::max(std::pow(10, std::floor(std::log10(tick))), 1.0);
  return kValueTicks * std::llround(std::ceil(tick / power) * power);
}

/// The smallest of 1, 2, 5, 10, 20, ... that covers `steps` in eight ticks.
std::size_t step_tick(std::size_t steps) {
  for (std::size_t power = 1;; power *= 10) {
    for (const std::size_t tick : {power, 2 * power, 5 * power}) {
      if (8 * tick >= steps) {
        return tick;
      }
    }
  }
}

std::string escaped(std::string_view text) {
  std::string markup;
  for (const char c : text) {
    markup += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
  }
  return markup;
}

class SvgChart {
 public:
  explicit SvgChart(const Chart& chart)
      : chart_(chart), steps_(chart.trend.values.size()), top_(top_of(chart)) {}

  std::string draw() && {
    out_.imbue(std::locale::classic());
    out_ << std::fixed << std::setprecision(1)
         << R"(<svg xmlns="http://www.w3.org/2000/svg" width="720" height="400" )"
         << R"(viewBox="0 0 720 400" font-family="sans-serif" font-size="13">)" << '\n'
         << "<title>" << escaped(chart_.title) << ": " << chart_.trend.name << " by "
         << chart_.step_name << "</title>\n"
         << R"(<rect width="720" height="400" fill="white"/>)" << '\n';
    draw_axes();
    draw_series();
    out_ << "</svg>\n";
    return out_.str();
  }

 private:
  static constexpr double kLeft = 56;
  static constexpr double kRight = 696;
  static constexpr double kTop = 52;
  static constexpr double kBottom = 348;
  static constexpr double kLegendY = 26;
  static constexpr std::string_view kGrid = R"(stroke="#e5e7eb")";
  static constexpr std::string_view kDetail = R"(stroke="#93c5fd" stroke-width="1.2")";
  static constexpr std::string_view kTrend = R"(stroke="#1d4ed8" stroke-width="2.5")";
  static constexpr std::string_view kTarget = R"(stroke="#b45309" stroke-dasharray="6 4")";

  [[nodiscard]] double x(std::size_t step) const {
    const auto last = static_cast<double>(std::max<std::size_t>(steps_, 1));
    return std::lerp(kLeft, kRight, static_cast<double>(step) / last);
  }
  [[nodiscard]] double y(double value) const {
    return std::lerp(kBottom, kTop, std::max(value, 0.0) / static_cast<double>(top_));
  }

  void draw_axes() {
    for (std::int64_t value = 0; value <= top_; value += top_ / kValueTicks) {
      const double height = y(static_cast<double>(value));
      rule(kLeft, kRight, height, kGrid);
      label(kLeft - 8, height, "end", std::to_string(value));
    }
    for (std::size_t step = 0; step <= steps_; step += step_tick(steps_)) {
      label(x(step), kBottom + 16, "middle", std::to_string(step));
    }
    label((kLeft + kRight) / 2, kBottom + 36, "middle", chart_.step_name);
    label(kLeft, kLegendY, "start", escaped(chart_.title));
  }

  void draw_series() {
    rule(kLeft, kRight, y(chart_.target), kTarget);
    if (!chart_.detail.values.empty()) {
      trace(kDetail, chart_.detail.values);
      legend(310, kDetail, chart_.detail.name);
    }
    trace(kTrend, chart_.trend.values);
    legend(460, kTrend, chart_.trend.name);
    legend(610, kTarget, "target");
  }

  void trace(std::string_view stroke, const std::vector<double>& values) {
    out_ << R"(<polyline fill="none" stroke-linejoin="round" )" << stroke << " points=\"";
    for (std::size_t i = 0; i < values.size(); ++i) {
      out_ << (i == 0 ? "" : " ") << x(i + 1) << ',' << y(values[i]);
    }
    out_ << "\"/>\n";
  }

  void legend(double left, std::string_view stroke, std::string_view name) {
    rule(left, left + 26, kLegendY, stroke);
    label(left + 32, kLegendY, "start", name);
  }

  void rule(double left, double right, double height, std::string_view stroke) {
    out_ << "<path d=\"M" << left << ' ' << height << 'H' << right << "\" " << stroke << "/>\n";
  }

  void label(double across, double middle, std::string_view anchor, std::string_view text) {
    out_ << "<text x=\"" << across << "\" y=\"" << middle + 4 << "\" text-anchor=\"" << anchor
         << R"(" fill="#374151">)" << text << "</text>\n";
  }

  const Chart& chart_;
  std::size_t steps_;
  std::int64_t top_;
  std::ostringstream out_;
};

/// The character for a cell that is filled from below by `fraction`.
std::string_view cell(double fraction, bool unicode) {
  constexpr std::array<std::string_view, 9> kBlocks{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::array<std::string_view, 9> kAscii{" ", "_", "_", ".", ".", ":", ":", "#", "#"};
  return (unicode ? kBlocks : kAscii).at(std::lround(8 * std::clamp(fraction, 0.0, 1.0)));
}

}  // namespace

std::string to_svg(const Chart& chart) {
  return SvgChart(chart).draw();
}

std::string to_text(const Chart& chart, int width, bool unicode) {
  constexpr int kRows = 2 * kValueTicks;
  const std::vector<double>& values = chart.trend.values;
  const std::int64_t top = top_of(chart);
  const int digits = static_cast<int>(std::to_string(top).size());
  const int columns = std::clamp(width - digits - 2, 16, 64);

  std::ostringstream out;
  out << chart.trend.name << '\n';
  for (int row = kRows; row > 0; --row) {
    std::string cells;
    for (int column = 1; column <= columns && !values.empty(); ++column) {
      const double value = values[(column * values.size() - 1) / columns];
      cells += cell(value * kRows / static_cast<double>(top) - (row - 1), unicode);
    }
    cells.erase(cells.find_last_not_of(' ') + 1);
    out << std::setw(digits) << (row % 2 == 0 ? std::to_string(top * row / kRows) : "")
        << (unicode ? " │" : " |") << cells << '\n';
  }
  out << std::setw(digits + 3) << 1 << std::setw(columns - 1)
      << chart.step_name + " " + std::to_string(values.size());
  return out.str();
}

std::string progress_bar(double value, double target) {
  constexpr int kBarWidth = 24;
  std::string bar(static_cast<std::size_t>(std::clamp(value / target, 0.0, 1.0) * kBarWidth), '#');
  bar.resize(kBarWidth, '-');
  return "[" + bar + "] " + fixed(value, 0) + " of " + fixed(target, 0);
}

}  // namespace examples
