# Sourced by ./dev: `fuzz [SECONDS [TARGET...]]` builds the fuzzer in build-fuzz/, and runs each
# target in turn. It stops at the first finding.

fuzz() {
  local seconds=${1:-600} tree=$root/build-fuzz compiler target
  local targets=(hello frames records codecs safetensors)
  if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
    say "fuzz takes the seconds for each target, not '$seconds'"
    exit 2
  fi
  (($# < 2)) || targets=("${@:2}")
  compiler=$(type -P clang++-22 || type -P clang++) || {
    say "fuzzing needs Clang and its runtime (Debian: clang, libclang-rt-dev)"
    exit 1
  }

  cmake -S "$root" -B "$tree" -G Ninja --log-level=WARNING "${cmake_flags[@]}" \
    "-DCMAKE_CXX_COMPILER=$compiler" -DCMAKE_BUILD_TYPE=None \
    -DTENSORCALL_BUILD_{TOOLS,EXAMPLES,BENCH}=OFF -DTENSORCALL_BUILD_{TESTS,FUZZER}=ON >&2
  cmake --build "$tree" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}" --target fuzzer >&2

  local TIMEFORMAT='%0U s of user and %0S s of system time'
  for target in "${targets[@]}"; do
    local corpus=$tree/corpus/$target log=$tree/$target.log
    mkdir -p "$corpus"
    find "$root/tests/fuzz/findings" -name "$target-*" -exec cp {} "$corpus" \;
    say "fuzzing $target for $seconds s; the log is ${log#"$root"/}"
    # No input is near 16 MiB, so such an allocation means that a claimed size was believed.
    time OMP_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1 "$tree/bin/fuzzer" "--target=$target" \
      "--seeds=$corpus" "-max_total_time=$seconds" -max_len=2048 -timeout=20 -malloc_limit_mb=16 \
      -use_value_profile=1 -print_funcs=0 "-artifact_prefix=$tree/$target-" "$corpus" 2>"$log" || {
      grep -v "^#[0-9]" "$log" >&2
      exit 1
    }
    echo "$target: no finding. $(grep '^Done' "$log")"
  done
}
