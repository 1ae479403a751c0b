#!/usr/bin/env bash
# lint.sh [FOLDER...] checks the format, layers and scripts, and runs clang-tidy on the folders.
# With python/ among them, or with none, the mypy of $PYTHON checks the typed Python too.
# lint.sh --format formats in place.
# clang-tidy reads what $BUILD_DIR compiles, so a CUDA-only file is tidied in a CUDA build alone.
set -euo pipefail
cd "$(dirname "$0")/.."
build_dir=${BUILD_DIR:-$PWD/build}

skipped=(\( -name '.?*' ! -name .ci -o -path ./build -o -path './build-*' \) -prune -o -type f)

sources() { find "$@" "${skipped[@]}" \( -name '*.h' -o -name '*.cpp' \) -print0; }

# The scripts that name a shell in their first line. They bring in those that they source.
shell_scripts() {
  find . "${skipped[@]}" \( -perm -u+x -o -name '*.sh' -o -name '*.sbatch' \) \
    -exec awk 'FNR == 1 && /^#!.*sh$/ { print FILENAME } { nextfile }' {} +
}

if [[ ${1:-} == --format ]]; then
  sources . | xargs -0 clang-format -i
  ruff format --quiet .
  exit
fi

status=0
sources "${@:-.}" | xargs -0 clang-format --dry-run --Werror || status=1
cmake -P scripts/lint_layers.cmake || status=1
ruff format --quiet --check . || status=1
ruff check --quiet . || status=1
if [[ ${PYTHON:-} && ($# == 0 || " $* " =~ \ (\./)?python/?\ ) ]]; then
  "$PYTHON" -m mypy --cache-dir "$build_dir/mypy" || status=1
fi
shell_scripts | xargs shellcheck --external-sources --check-sourced || status=1
if shell_scripts | xargs grep -nE '^[^#]*\bwait +-n'; then
  echo "That can miss a job's end. Send exit codes through a pipe, as examples/cluster/ssh.sh does."
  status=1
fi

cmake "-DBUILD_DIR=$build_dir" "-DFOLDERS=$(IFS=';' && echo "$*")" -P scripts/lint_units.cmake
# With huge pages for its heap, clang-tidy spends far less time in page faults.
printf '%s\0' "$build_dir"/lint/*.cpp | GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
  xargs -0 -n 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" \
    clang-tidy --quiet -p "$build_dir/lint" || status=1
exit $status
