#!/usr/bin/env bash
# on_hosts.sh PROGRAM [FLAGS...] does the chaos run on four hosts that are network namespaces, where
# it can cut workers off. It exits with 77, and the reason, where that cannot be set up.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

if ! reason=$(unshare --user --map-root-user --net nft add table inet probe 2>&1); then
  echo "skipped: partitions need nftables in a network namespace: $reason"
  exit 77
fi
# The conductor runs on the first host, and starts its workers on all four.
# shellcheck disable=SC2016
exec "$(dirname "$0")/../../examples/cluster/namespaces.sh" 4 \
  sh -c '[ "$RANK" != 0 ] || exec env -u RANK -u WORLD_SIZE "$@"' sh \
  "${1:?give the endurance program}" chaos --on-hosts "${@:2}"
