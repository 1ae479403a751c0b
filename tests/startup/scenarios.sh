#!/usr/bin/env bash
# scenarios.sh NAME runs one start-up scenario with real programs. It exits with 77, and the reason,
# where the scenario cannot be set up. The build passes BIN, PROBE and NO_TENSORPIPE.
# shellcheck disable=SC2016
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
hosts=$root/examples/cluster/namespaces.sh
run=$BIN/tensorcall-run
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export OMP_NUM_THREADS=1
export TMPDIR=$scratch  # torchrun leaves a folder there.

skip() { echo "skipped: $*" && exit 77; }

# expect CODE COMMAND... keeps the command's output for `shows`.
expect() {
  local wanted=$1 code=0 && shift
  "$@" >"$scratch/output" 2>&1 || code=$?
  cat "$scratch/output"
  ((code != 77)) || exit 77
  ((code == wanted)) || { echo "FAILED: exit code $code, not $wanted" && exit 1; }
}

# shows COUNT PATTERN: that many lines of the output match. COUNT may be "some".
shows() {
  local found
  found=$(grep -cE -- "$2" "$scratch/output" || true)
  [[ $found == "$1" || ($1 == some && $found != 0) ]] ||
    { echo "FAILED: $found lines match '$2', not $1" && exit 1; }
}

# on_rank N SETTING COMMAND... gives one rank a variable of its own.
on_rank=(sh -c '[ "$RANK" != "$1" ] || export "$2"; shift 2; exec "$@"' sh)

advertises_the_route_to_the_store() {
  for backend in $BACKENDS; do
    TENSORCALL_BACKEND=$backend expect 0 "$hosts" 3 "$PROBE"
    shows 3 "used $backend at 192\.0\.2\.[1-3]:[0-9]+$"
  done
}

obeys_an_interface_or_address() {
  for backend in $BACKENDS; do
    export TENSORCALL_BACKEND=$backend
    # A store file gives no route to go by, and the first interface is the wrong one.
    TENSORCALL_INTERFACE=eth0 expect 0 "$hosts" 2 "$PROBE" "file://$scratch/store"
    shows 2 "used $backend at 192\.0\.2\.[12]:[0-9]+$"
    TENSORCALL_ADDRESS=127.0.0.9 expect 0 "$run" --nproc-per-node 2 "$PROBE"
    shows 2 "used $backend at 127\.0\.0\.9:[0-9]+$"
  done
  TENSORCALL_INTERFACE=eth7 expect 1 "$hosts" 1 "$PROBE"
  shows 1 "no network interface named 'eth7'.*decoy0, eth0, lo"
  TENSORCALL_ADDRESS=192.0.2.99 expect 1 "$hosts" 1 "$PROBE"
  shows 1 "'192.0.2.99' is not an address of this host, which has .*192.0.2.1"
}

obeys_a_port_range() {
  export TENSORCALL_PORT_RANGE=30000-30003
  # Every socket that was accepted, the pipes' among them, is still there or in TIME-WAIT.
  expect 0 "$hosts" 2 sh -c '"$0" && ss -Htan | sed "s/^/socket /"' "$PROBE"
  shows 2 'used tensorpipe at 192\.0\.2\.[12]:30000$'
  shows some '^socket .*:30000 *'
  shows "$(grep -c '^socket ' "$scratch/output")" '^socket .*:(30000|29500)( |$)'
  TENSORCALL_SAME_HOST_SHORTCUTS=0 expect 0 "$hosts" 1 "$run" --nproc-per-node 4 "$PROBE"
  TENSORCALL_PORT_RANGE=30000-30000 expect 1 "$hosts" 1 "$run" --nproc-per-node 2 "$PROBE"
  # The other rank repeats it, unless the launcher has stopped that first.
  shows $((1 + $(grep -c 'could not start: every port' "$scratch/output" || true))) \
    'every port from 30000 to 30000 is taken'
  TENSORCALL_BACKEND=process_group expect 1 "$hosts" 2 "$PROBE"
  shows some 'Gloo cannot keep to one'
}

works_with_and_without_ipv6() {
  [[ -e /proc/sys/net/ipv6 ]] || skip "this system has no IPv6"
  for backend in $BACKENDS; do
    export TENSORCALL_BACKEND=$backend
    expect 0 "$hosts" 1 "$run" --nproc-per-node 2 "$PROBE" 'tcp://[::1]:29500'
    shows 2 "used $backend at \[::1\]:[0-9]+$"
    expect 0 "$hosts" 1 sh -c 'echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6 && exec "$@"' sh \
      "$run" --nproc-per-node 2 "$PROBE" tcp://localhost:29500
    shows 2 "used $backend at 127\.0\.0\.1:[0-9]+$"
  done
}

needs_a_token_beyond_loopback() {
  TENSORCALL_TOKEN='' expect 1 "$hosts" 2 "$PROBE"
  shows 1 'reaches beyond loopback.*TENSORCALL_TOKEN'
  TENSORCALL_TOKEN='' TENSORCALL_ALLOW_UNAUTHENTICATED=1 expect 0 "$hosts" 2 "$PROBE"
  expect 1 "$hosts" 2 "${on_rank[@]}" 1 TENSORCALL_TOKEN=another "$PROBE"
  shows 1 'has another token'
}

waits_for_the_stores_name_to_resolve() {
  # The name comes to the namespace's /etc/hosts only once both workers have missed it.
  local job='log=$0 && : >"$log"
    { until [ "$(grep -c "does not resolve yet" "$log")" = 2 ]; do sleep 0.05; done
      echo "127.0.0.1 latecomer" >>/etc/hosts; } &
    "$@" >>"$log" 2>&1; code=$?; cat "$log"; exit $code'
  for backend in $BACKENDS; do
    TENSORCALL_BACKEND=$backend expect 0 "$hosts" 1 sh -c "$job" "$scratch/log" \
      "$run" --nproc-per-node 2 "$PROBE" tcp://latecomer:29500
    shows 2 "used $backend"
  done
  PROBE_STARTUP_SECONDS=1 expect 1 "$hosts" 1 "$PROBE" tcp://absent:29500
  shows 1 "timed out after 1 s: the store's host 'absent' does not resolve"
}

ignores_the_store_file_of_a_killed_run() {
  local store=file://$scratch/store
  # Two of three ranks sign up, and are killed while they wait for the third.
  RANK=0 WORLD_SIZE=3 TENSORCALL_TOKEN=same "$PROBE" "$store" &
  RANK=1 WORLD_SIZE=3 TENSORCALL_TOKEN=same "$PROBE" "$store" &
  until grep -qas worker1 "$scratch/store"; do sleep 0.05; done
  jobs -p | xargs kill -KILL
  wait
  for _ in first second; do
    TENSORCALL_TOKEN=same expect 0 "$run" --nproc-per-node 3 "$PROBE" "$store"
    shows 3 'used [a-z_]+ at 127\.0\.0\.1:[0-9]+$'
  done
}

falls_back_when_memory_cannot_be_read() {
  # Each worker is process 1 of a PID namespace of its own. Like a container it also has its own
  # /dev/shm, where OpenMP keeps a file by process id and aborts if it meets another's.
  # shellcheck disable=SC2016  # The worker's shell expands it.
  expect 0 "$hosts" 1 "$run" --nproc-per-node 2 unshare --pid --fork --mount \
    sh -c 'mount -t tmpfs tmpfs /dev/shm && exec "$0"' "$PROBE"
  shows 2 'used tensorpipe'
  shows some 'cannot read the memory of worker[01], so large tensors go over a socket'
  shows some 'cannot share memory with worker[01], so small messages stay on a socket'
}

falls_back_when_one_build_lacks_tensorpipe() {
  local mixed=("$run" --nproc-per-node 3 "${on_rank[@]}" 2 "LD_PRELOAD=$NO_TENSORPIPE" "$PROBE")
  expect 0 "${mixed[@]}"
  shows 3 'used process_group'
  shows 1 'uses the process_group backend, because worker2 cannot use TensorPipe'
  TENSORCALL_BACKEND=tensorpipe expect 1 "${mixed[@]}"
  shows some 'asks for the tensorpipe backend, but worker2 cannot use TensorPipe'
}

keeps_a_peer_through_a_long_transfer() {
  local slow='ip link set lo up && tc qdisc add dev lo root tbf rate 200mbit burst 256k latency 50ms'
  unshare --map-root-user --net sh -c "$slow" || skip "cannot make a network namespace with a slow link"
  # Each 48 MB tensor is under way for about twice the heartbeat timeout.
  for backend in $BACKENDS; do
    TENSORCALL_BACKEND=$backend TENSORCALL_SAME_HOST_SHORTCUTS=0 TENSORCALL_HEARTBEAT_TIMEOUT=2 \
      PROBE_ELEMENTS=6000000 expect 0 unshare --map-root-user --net sh -c "$slow"' && exec "$@"' sh \
      "$run" --nproc-per-node 2 "$PROBE"
    shows 2 "used $backend"
  done
}

starts_32_workers() {
  for backend in $BACKENDS; do
    TENSORCALL_BACKEND=$backend expect 0 "$run" --nproc-per-node 32 "$PROBE"
    shows 32 "used $backend"
  done
}

takes_sruns_variables() {
  export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3
  SLURM_STEP_NODELIST='host[0-1],host2' expect 0 "$hosts" 3 sh -c \
    'export SLURM_PROCID=$RANK; exec env -u RANK -u WORLD_SIZE -u MASTER_ADDR -u MASTER_PORT "$0"' \
    "$PROBE"
  shows 3 'used [a-z_]+ at 192\.0\.2\.[1-3]:'
}

# In these two, one episode is too few to reach the target, so the exit code is 1.
example_spawns_in_a_slurm_shell() {
  SLURM_PTY_PORT=4000 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_TASK_PID=$$ \
    expect 1 "$BIN/rl_cartpole" --world-size 3 --max-episodes 1
  shows 1 'Not solved in 1 episode'
}

example_reads_flags_as_typed() {
  expect 1 "$BIN/rl_cartpole" --device CPU --max-episodes '1 ' $'--traffic\r'
  shows 1 '^agent sent'
  expect 2 "$BIN/rl_cartpole" --max-episodes $'1\e[2J'
  shows 1 'not "1\\x1b\[2J"'
}

# over_ssh HOSTS COMMAND... runs ssh.sh with a shell on this host in place of ssh.
over_ssh() {
  printf '#!/bin/sh\nexec sh -c "$2"\n' >"$scratch/ssh" && chmod +x "$scratch/ssh"
  SSH=$scratch/ssh "$hosts" 1 "$root/examples/cluster/ssh.sh" "$@"
}

ssh_script_starts_every_rank() {
  expect 0 over_ssh localhost,second "$PROBE"
  shows 2 'worker[01] used'
}

# gives_its_ranks_exit_code LAUNCHER... needs a launcher of three ranks.
gives_its_ranks_exit_code() {
  expect 0 "$@" sh -c 'echo "rank $RANK ran"'
  shows 3 '^rank [0-2] ran$'
  # A failure counts among successes, and does not wait for ranks that never end.
  expect 3 "$@" sh -c '[ "$RANK" != 2 ] || exit 3'
  expect 3 "$@" sh -c '[ "$RANK" != 1 ] || exit 3; exec sleep infinity'
  expect 137 "$@" sh -c '[ "$RANK" != 1 ] || kill -KILL $$; exec sleep infinity'
}

scripts_give_their_ranks_exit_code() {
  gives_its_ranks_exit_code "$hosts" 3
  gives_its_ranks_exit_code over_ssh localhost,second,third
}

find_launcher() {
  launcher=$(PATH=$root/.deps/bench/bin:$PATH type -P "$1") || skip "no $1; ./dev bench installs one"
}

cartpole_under_torchrun() {
  find_launcher torchrun
  expect 0 "$hosts" 1 "$launcher" --standalone --nproc-per-node 2 --no-python "$BIN/rl_cartpole"
  shows 1 'Solved in'
}

restarts_on_torchruns_store() {
  find_launcher torchrun
  expect 0 "$hosts" 1 "$launcher" --standalone --nproc-per-node 2 --max-restarts 1 --no-python \
    sh -c '"$0" && [ "$TORCHELASTIC_RESTART_COUNT$RANK" != 00 ]' "$PROBE"
  shows 2 'worker0 used'
}

cartpole_under_mpirun() {
  find_launcher mpirun
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 expect 0 "$hosts" 1 \
    env -u RANK -u WORLD_SIZE -u MASTER_ADDR -u MASTER_PORT -u TENSORCALL_TOKEN \
    "$launcher" --oversubscribe --bind-to none -n 2 "$BIN/rl_cartpole"
  shows 1 'Solved in'
}

# An example exits with 0 only if it reaches its target.
example_on_three_hosts() {
  expect 0 "$hosts" 3 "$BIN/$1"
}

"$@"
