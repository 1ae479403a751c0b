#include "rl_cartpole/curve.h"

#include <locale>
#include <sstream>

#include "common/chart.h"
#include "common/text.h"

namespace cartpole {
namespace {

using examples::fixed;

examples::Chart chart_of(const Curve& curve) {
  examples::Chart chart{.title = "CartPole-v1",
                        .step_name = "episode",
                        .trend = {.name = "running reward"},
                        .detail = {.name = "episode reward"},
                        .target = Curve::kTarget};
  for (const auto& [episode, running_reward] : curve.points()) {
    chart.trend.values.push_back(running_reward);
    chart.detail.values.push_back(episode.reward);
  }
  return chart;
}

}  // namespace

std::string to_csv(const Curve& curve) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "episode,steps,reward,running_reward\n";
  std::size_t number = 0;
  for (const auto& [episode, running_reward] : curve.points()) {
    out << ++number << ',' << episode.steps << ',' << fixed(episode.reward, 3) << ','
        << fixed(running_reward, 3) << '\n';
  }
  return out.str();
}

std::string to_svg(const Curve& curve) {
  return examples::to_svg(chart_of(curve));
}

std::string to_text(const Curve& curve, int width, bool unicode) {
  return examples::to_text(chart_of(curve), width, unicode);
}

}  // namespace cartpole
