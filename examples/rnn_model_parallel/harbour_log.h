#pragma once

#include <string>

namespace rnn {

/// The built-in text: 1,500 lines of a made-up harbour log, the same on every run. Each line ends
/// with the cargo that its ship always carries, so a model gains from remembering the ship.
std::string harbour_log();

}  // namespace rnn
