#!/usr/bin/env bash
# Runs a program on several hosts over ssh, one rank on each:
#
#     ssh.sh alpha,beta,gamma /opt/tensorcall/bin/rl_cartpole
#     ssh.sh alpha,beta /opt/tensorcall/bin/rnn_model_parallel --data /data/book.txt
#
# The program must be at that path on every host, and the others must know the first by that name.
# SSH overrides the ssh command, and MASTER_PORT the port.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 HOST,HOST,... PROGRAM [ARGS...]" >&2
  exit 2
fi
IFS=, read -ra hosts <<<"$1" && shift
token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')

# The token comes on standard input, since anyone on a host can read a command line. That input
# then stays open, and its end tells the host that this script is gone.
# shellcheck disable=SC2016
on_host='read -r TENSORCALL_TOKEN; export TENSORCALL_TOKEN; exec 3<&0; "$@" </dev/null & worker=$!;'
# shellcheck disable=SC2016
on_host+=' { cat <&3; kill $worker; } >/dev/null 2>&1 & wait $worker'

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
# Exit codes come through a pipe, because `wait -n` can miss a job that ends just as it is called.
mkfifo "$scratch/codes"
exec {codes}<>"$scratch/codes"
for rank in "${!hosts[@]}"; do
  mkfifo "$scratch/$rank"
  command=(env "RANK=$rank" "WORLD_SIZE=${#hosts[@]}" "MASTER_ADDR=${hosts[0]#*@}"
    "MASTER_PORT=${MASTER_PORT:-29500}" sh -c "$on_host" sh "$@")
  (
    set +e
    ${SSH:-ssh} "${hosts[rank]}" "${command[*]@Q}" {codes}>&-
    echo $? >&"$codes"
  ) <"$scratch/$rank" &
done
for rank in "${!hosts[@]}"; do
  exec {input}>"$scratch/$rank"
  echo "$token" >&"$input"
done
for _ in "${hosts[@]}"; do
  read -ru "$codes" code
  ((code == 0)) || exit "$code"
done
