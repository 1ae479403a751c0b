#!/usr/bin/env bash
# Runs a program under Slurm, one rank on each node:
#
#     sbatch slurm.sbatch /opt/tensorcall/bin/rl_cartpole
#     sbatch --nodes 2 slurm.sbatch /opt/tensorcall/bin/rnn_model_parallel --data /data/book.txt
#
# The workers take their ranks and their meeting place from srun's own variables.

#SBATCH --job-name=tensorcall
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:15:00

set -euo pipefail
TENSORCALL_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export TENSORCALL_TOKEN OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
srun --kill-on-bad-exit --label "${@:?give a program and its arguments}"
