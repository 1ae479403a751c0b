#include "rl_cartpole/flags.h"

namespace cartpole {

examples::CommandLine command_line(Flags& flags) {
  examples::CommandLine line("rl_cartpole",
                             "Learns CartPole-v1 by REINFORCE. Rank 0 is the agent, and every "
                             "other rank is an observer that asks it for actions.",
                             flags, {.min = 2, .max = 256});
  line.add_number("--gamma", flags.gamma, {.min = 0, .max = 1}, "The discount on later rewards");
  line.add_number("--log-interval", flags.log_interval, {.min = 1}, "Episodes between log lines");
  line.add_number("--max-episodes", flags.max_episodes, {.min = 1},
                  "Give up after this many episodes");
  line.add_switch("--split-policy", flags.split_policy,
                  "Put the policy's two layers on different workers");
  line.add_switch("--graph-per-step", flags.graph_per_step,
                  "Record a graph while acting, and learn through it");
  line.add_switch("--batch", flags.batch, "Choose all observers' actions in one forward pass");
  line.forbid_together("--graph-per-step", "--split-policy");
  line.add_output("--save", flags.save, "Write the policy's weights, for torch.load");
  line.add_outputs("--curve", flags.curves, {".svg", ".csv"},
                   "Write the reward curve as .svg or .csv; may be repeated");
  return line;
}

}  // namespace cartpole
