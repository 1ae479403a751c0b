#pragma once

#include <cstdint>
#include <functional>

namespace tensorcall {

/// The learning rate of a step, given the number of steps before it.
using Schedule = std::function<double(int64_t step)>;

/// `rate`, multiplied by `factor` after every `period` steps.
Schedule step_decay(double rate, int64_t period, double factor);

/// Rises in a line to `rate` over the first `warm_up` steps, then falls along half a cosine to
/// reach zero after `steps` in all.
Schedule cosine_decay(double rate, int64_t steps, int64_t warm_up = 0);

}  // namespace tensorcall
