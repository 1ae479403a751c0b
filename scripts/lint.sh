#!/usr/bin/env bash
# lint.sh [FOLDER...] checks the format and runs clang-tidy; lint.sh --format formats in place.
# clang-tidy reads what $BUILD_DIR compiles, so a CUDA-only file is tidied in a CUDA build alone.
set -euo pipefail
cd "$(dirname "$0")/.."
build_dir=${BUILD_DIR:-$PWD/build}

sources() {
  find "$@" \( -name '.?*' -o -path './build' -o -path './build-*' \) -prune -o \
    \( -name '*.h' -o -name '*.cpp' \) -print0
}

if [[ ${1:-} == --format ]]; then
  sources . | xargs -0 clang-format -i
  exit
fi

status=0
sources "${@:-.}" | xargs -0 clang-format --dry-run --Werror || status=1

cmake "-DBUILD_DIR=$build_dir" "-DFOLDERS=$(IFS=';' && echo "$*")" -P scripts/lint_units.cmake
printf '%s\0' "$build_dir"/lint/*.cpp |
  xargs -0 -n 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" \
    clang-tidy --quiet -p "$build_dir/lint" || status=1
exit $status
