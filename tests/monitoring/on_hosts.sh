#!/usr/bin/env bash
# Runs on each host of namespaces.sh. All train, and the last asks for the job's status.
set -euo pipefail
bin=$1

if ((RANK != WORLD_SIZE - 1)); then
  # It ends when the last host's worker is killed.
  "$bin/pipeline_parallel" --steps 1000000 >/dev/null 2>&1 || true
  exit
fi

"$bin/pipeline_parallel" --steps 1000000 &
trap 'kill -KILL $!' EXIT

# shows <how many workers are alive> <tensorcall-status and its arguments>
shows() {
  local output
  for _ in {1..200}; do
    output=$("${@:2}" 2>&1) || true
    if (($(grep -c ' alive ' <<<"$output") == $1)); then
      echo "$output"
      return
    fi
    sleep 0.3
  done
  echo "${*:2} never showed $1 alive: $output" >&2
  exit 1
}

shows 3 "$bin/tensorcall-status" "tcp://$MASTER_ADDR:$MASTER_PORT" | grep 'driver .* host0 '
shows 3 "$bin/tensorcall-status" | grep 'stage1 .* host1 '
# The worker on this host needs no token, and the others do.
shows 1 env TENSORCALL_TOKEN= "$bin/tensorcall-status" --timeout=30 | grep 'driver .*has a token'
