#include "rnn_model_parallel/harbour_log.h"

#include <array>
#include <random>

namespace rnn {

std::string harbour_log() {
  struct Ship {
    const char* name;
    const char* cargo;
  };
  constexpr std::array<Ship, 8> kShips{{{"brig Heron", "salt fish"},
                                        {"brig Plover", "oak planks"},
                                        {"schooner Linnet", "apples and pears"},
                                        {"schooner Petrel", "raw wool"},
                                        {"barge Otter", "coal"},
                                        {"barge Badger", "slate for the roofs"},
                                        {"ferry Swift", "the mail"},
                                        {"ferry Tern", "sheep for the market"}}};
  constexpr std::array kTimes{"At dawn",       "Before noon",        "Late in the day",
                              "After dark",    "On the high tide",   "When the fog lifted",
                              "In heavy rain", "As the wind dropped"};
  constexpr std::array kMoves{"came in from", "set out for", "turned back from", "was sighted off"};
  constexpr std::array kPlaces{"the north cape", "the outer islands", "the river mouth",
                               "the old lighthouse", "the far shore"};

  // The generator's numbers are the same everywhere, which a distribution's are not.
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto any_of = [&](const auto& choices) { return choices[random() % choices.size()]; };
  std::string log;
  for (int line = 0; line < 1500; ++line) {
    const Ship ship = any_of(kShips);
    for (const char* part : {any_of(kTimes), ", the ", ship.name, " ", any_of(kMoves), " ",
                             any_of(kPlaces), " with ", ship.cargo, ".\n"}) {
      log += part;
    }
  }
  return log;
}

}  // namespace rnn
