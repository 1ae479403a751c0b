#!/usr/bin/env bash
# Runs a program on hosts that are network namespaces of this machine, one rank on each:
#
#     namespaces.sh 3 build/bin/rl_cartpole
#
# It needs no privilege where user namespaces are allowed, and changes nothing outside its own.
# The hosts are as awkward as real ones: each resolves its own name to 127.0.1.1, and its first
# interface leads nowhere. The exit code is 77 if the namespaces cannot be made.
set -euo pipefail

if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]?$ ]]; then
  echo "usage: $0 HOSTS PROGRAM [ARGS...]   (1 to 99 hosts)" >&2
  exit 2
fi

if [[ -z ${TENSORCALL_INSIDE_NAMESPACES:-} ]]; then
  export PATH=$PATH:/usr/sbin:/sbin TENSORCALL_INSIDE_NAMESPACES=1
  # With a PID namespace, nothing outlives this script.
  isolate=(unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc)
  if ! reason=$("${isolate[@]}" ip link add probe type veth 2>&1); then
    echo "cannot make network namespaces here: $reason" >&2
    exit 77
  fi
  exec "${isolate[@]}" "$BASH" "$0" "$@"
fi

hosts=$1 && shift
mount -t tmpfs none /run
# Process ids start afresh here, and OpenMP aborts if it meets the file of another with its id.
mount -t tmpfs none /dev/shm
ip link add switch type bridge
ip link set switch up

for ((rank = 0; rank < hosts; rank++)); do
  ip netns add "host$rank"
  ip -netns "host$rank" -batch - <<END
link set lo up
link add decoy0 type veth peer name decoy1
address add 198.51.100.$((rank + 1))/24 dev decoy0
link set decoy0 up
link set decoy1 up
END
  ip link add "port$rank" type veth peer name eth0 netns "host$rank"
  ip link set "port$rank" master switch up
  ip -netns "host$rank" address add "192.0.2.$((rank + 1))/24" dev eth0
  ip -netns "host$rank" link set eth0 up
  {
    echo "127.0.0.1 localhost"
    for ((other = 0; other < hosts; other++)); do
      if ((other == rank)); then echo "127.0.1.1 host$other"; else echo "192.0.2.$((other + 1)) host$other"; fi
    done
  } >"/run/hosts$rank"
done

export WORLD_SIZE=$hosts MASTER_ADDR=host0 MASTER_PORT=29500 OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export TENSORCALL_TOKEN=${TENSORCALL_TOKEN-$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')}
# Exit codes come through a pipe, because `wait -n` can miss a job that ends just as it is called.
mkfifo /run/codes
exec {codes}<>/run/codes
for ((rank = 0; rank < hosts; rank++)); do
  (
    set +e
    # shellcheck disable=SC2016
    RANK=$rank ip netns exec "host$rank" unshare --uts sh -c \
      'hostname "host$RANK" && mount --bind "/run/hosts$RANK" /etc/hosts && exec "$@"' sh "$@" {codes}>&-
    echo $? >&"$codes"
  ) &
done
for ((rank = 0; rank < hosts; rank++)); do
  read -ru "$codes" code
  ((code == 0)) || exit "$code"
done
