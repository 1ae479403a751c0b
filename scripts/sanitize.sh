# Sourced by ./dev for `test --sanitize`. It builds the library and its tests, which are ours to
# instrument, and leaves out the programs, whose time goes into libtorch.

test_sanitized() {
  local kind=${1:-} flags suppressions=$root/tests/sanitizers
  case $kind in
    address) flags='-fsanitize=address,undefined -fno-sanitize-recover=all' ;;
    thread) flags='-fsanitize=thread -Wno-tsan' ;;
    *) say "--sanitize takes address or thread" && exit 2 ;;
  esac
  build_dir+=-$kind
  werror=OFF  # Instrumented code draws false warnings from the optimiser.
  # Without NDEBUG, some classes in libtorch's headers have other members than in its library.
  cmake_flags+=("-DCMAKE_CXX_FLAGS=$flags -fno-omit-frame-pointer" '-DCMAKE_CXX_FLAGS_RELEASE=-O0 -g1 -DNDEBUG'
    '-DTENSORCALL_BUILD_'{TOOLS,EXAMPLES,BENCH}'=OFF')
  # UBSan checks a cast in libtorch's headers against the type information of c10::DynamicType, which
  # libtorch does not export. No value of ours has that type.
  cmake_flags+=('-DCMAKE_'{SHARED,EXE}'_LINKER_FLAGS=-Wl,--defsym=_ZTIN3c1011DynamicTypeE=0')
  build
  # A finding ends the process with a code that no test expects of it.
  export ASAN_OPTIONS=exitcode=66:allocator_may_return_null=1
  export LSAN_OPTIONS=exitcode=66:print_suppressions=0:suppressions=$suppressions/leak.supp
  export UBSAN_OPTIONS=exitcode=66:print_stacktrace=1
  export TSAN_OPTIONS=exitcode=66:suppressions=$suppressions/thread.supp
  export OMP_NUM_THREADS=1  # OpenMP orders its threads by means that no sanitizer sees.
  # Left out: tests that run programs built without the sanitizer or load a library ahead of it, one that
  # runs only libtorch's own engine, and further set-ups of suites that know nothing of the transport.
  run_tests --parallel 2 --label-exclude '^(slow|mpi|package|without_tensorpipe)$' \
    --exclude-regex '^(agent|autograd)_tests[.](tcp|pipe|process_group)$|^api[.]exported$|^a model trains on the late' \
    "${@:2}"
}
