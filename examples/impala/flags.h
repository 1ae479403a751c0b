#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "common/command_line.h"

namespace impala {

struct Flags : examples::CommonFlags {
  std::optional<std::filesystem::path> model;
  int target = 1500;
  int max_updates = 1000;
  int log_interval = 5;
  int save_every = 10;
  bool lead = false;
  bool join = false;
  std::optional<std::filesystem::path> checkpoint;
  std::optional<std::filesystem::path> save;
  std::vector<std::filesystem::path> curves;
};

/// The command line that fills in `flags`.
inline examples::CommandLine command_line(Flags& flags) {
  flags.world_size = 3;
  examples::CommandLine line("impala",
                             "Teaches a MuJoCo robot to move. Rank 0 is the learner, and every "
                             "other rank is an actor that sends it rollouts.",
                             flags, {.min = 2, .max = 256});
  line.add_input("--model", flags.model, "The robot, such as Gymnasium's hopper.xml");
  line.add_number("--target", flags.target, {.min = 1}, "The mean score to stop at");
  line.add_number("--max-updates", flags.max_updates, {.min = 1}, "Give up after this many");
  line.add_number("--log-interval", flags.log_interval, {.min = 1}, "Updates between log lines");
  line.add_switch("--lead", flags.lead, "Be only the learner, at MASTER_ADDR and MASTER_PORT");
  line.add_switch("--join", flags.join, "Be only an actor, at MASTER_ADDR and MASTER_PORT");
  line.add_output("--checkpoint", flags.checkpoint,
                  "Keep the training state here, and resume from it if it exists");
  line.add_number("--save-every", flags.save_every, {.min = 1}, "Updates between checkpoints");
  line.add_output("--save", flags.save, "Write the weights, for torch.load");
  line.add_outputs("--curve", flags.curves, {".svg", ".csv"},
                   "Write the learning curve as .svg or .csv; may be repeated");
  for (const char* learners_flag : {"--lead", "--target", "--max-updates", "--log-interval",
                                    "--checkpoint", "--save-every", "--save", "--curve"}) {
    line.forbid_together("--join", learners_flag);
  }
  return line;
}

}  // namespace impala
