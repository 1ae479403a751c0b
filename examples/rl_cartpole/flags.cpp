#include "rl_cartpole/flags.h"

namespace cartpole {

examples::CommandLine command_line(Flags& flags) {
  examples::CommandLine line("rl_cartpole",
                             "Learns CartPole-v1 by REINFORCE. Rank 0 is the agent, and every "
                             "other rank is an observer that asks it for actions.",
                             flags, {.min = 2, .max = 256});
  line.add_number("--gamma", flags.gamma, {.min = 0, .max = 1}, "The discount on later rewards");
  line.add_number("--log-interval", flags.log_interval, {.min = 1}, "Episodes between log lines");
  line.add_number("--min-episodes", flags.min_episodes, {.min = 1},
                  "Go on for this many episodes, even if solved");
  line.add_number("--max-episodes", flags.max_episodes, {.min = 1},
                  "Give up after this many episodes");
  line.add_switch("--split-policy", flags.split_policy,
                  "Put the policy's two layers on different workers");
  line.add_switch("--graph-per-step", flags.graph_per_step,
                  "Record a graph while acting, and learn through it");
  line.add_switch("--batch", flags.batch, "Choose all observers' actions in one forward pass");
  line.add_switch("--elastic", flags.elastic, "Keep learning while observers die and join");
  line.add_switch("--lead", flags.lead,
                  "Be only the agent of an elastic run at MASTER_ADDR and MASTER_PORT");
  line.add_switch("--join", flags.join,
                  "Be one more observer of the elastic run at MASTER_ADDR and MASTER_PORT");
  line.forbid_together("--graph-per-step", "--split-policy");
  line.forbid_together("--elastic", "--split-policy");
  line.forbid_together("--lead", "--split-policy");
  line.forbid_together("--lead", "--join");
  line.add_output("--save", flags.save, "Write the policy's weights, for torch.load");
  line.add_outputs("--curve", flags.curves, {".svg", ".csv"},
                   "Write the reward curve as .svg or .csv; may be repeated");
  return line;
}

}  // namespace cartpole
