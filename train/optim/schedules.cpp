#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include <tensorcall/base/error.h>
#include <tensorcall/train/optim/schedules.h>

namespace tensorcall {

Schedule step_decay(double rate, int64_t period, double factor) {
  if (period < 1) {
    throw UsageError("step_decay needs a period of at least 1, not " + std::to_string(period));
  }
  return [=](int64_t step) {
    const int64_t periods = step / period;
    return rate * std::pow(factor, periods);
  };
}

Schedule cosine_decay(double rate, int64_t steps, int64_t warm_up) {
  if (warm_up < 0 || steps <= warm_up) {
    throw UsageError("cosine_decay needs 0 <= warm_up < steps, and was given a warm-up of " +
                     std::to_string(warm_up) + " in " + std::to_string(steps) + " steps");
  }
  return [=](int64_t step) {
    if (step < warm_up) {
      return rate * static_cast<double>(step + 1) / static_cast<double>(warm_up);
    }
    const double progress =
        static_cast<double>(std::min(step, steps) - warm_up) / static_cast<double>(steps - warm_up);
    return rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
  };
}

}  // namespace tensorcall
