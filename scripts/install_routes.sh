# Sourced by ./dev for `test --install`. Outside the checkout, it builds and runs the RL example by
# each way of getting tensorcall. Then a worker built by GCC and one built by Clang call each other.

# Prints GCC if $1 is Clang, and else the newest Clang.
other_compiler() {
  if "$1" --version | grep -qi clang; then
    type -P g++
  else
    type -P "$(compgen -c clang++ | grep -Ex 'clang\+\+(-[0-9]+)?' | sort -V | tail -n 1)"
  fi
}

fail() {
  say "$*"
  exit 1
}

# use_from_outside ROUTE COMPILER PREFIX [CMAKE ARGS...] builds tests/package/outside in
# $scratch/ROUTE, and trains CartPole with it. The program must load tensorcall from under PREFIX.
use_from_outside() {
  local tree=$scratch/$1 compiler=$2 prefix=$3 start=$SECONDS
  say "$1: building with $("$compiler" --version | head -n 1)"
  cmake -S "$scratch/project" -B "$tree" -G Ninja --log-level=WARNING \
    "-DCMAKE_CXX_COMPILER=$compiler" "-DCMAKE_CXX_COMPILER_LAUNCHER=$(type -P ccache || true)" "${@:4}"
  cmake --build "$tree" --parallel "$(build_jobs)"
  [[ $(ldd "$tree/cartpole") == *"=> $prefix/"*libtensorcall.so* ]] ||
    fail "$1: the program does not load tensorcall from $prefix"
  timeout 600 "$tree/cartpole" | tail -n 1  # It exits with 0 only if it has learnt the task.
  say "$1: passed in $((SECONDS - start)) s"
}

# Runs each installed tool, and looks for paths of the build folder in all that is installed.
check_prefix() {
  local tool
  for tool in "$1"/bin/*; do "$tool" --help >/dev/null; done
  ! grep -rlF -e "$build_dir/lib" -e "$scratch/installed" "$1" ||
    fail "those files name the place where they were built or installed"
}

route_install() {
  cmake --install "$build_dir" --prefix "$scratch/installed" >/dev/null
  mv "$scratch/installed" "$scratch/moved here"
  check_prefix "$scratch/moved here"
  use_from_outside install "$1" "$scratch/moved here" "-DCMAKE_PREFIX_PATH=$scratch/moved here"
}

route_archive() {
  cpack --config "$build_dir/CPackConfig.cmake" -B "$scratch/packed"
  mkdir "$scratch/unpacked"
  tar -xf "$scratch"/packed/*.tar.gz -C "$scratch/unpacked" --strip-components 1
  rm -r "$scratch/packed"
  check_prefix "$scratch/unpacked"
  use_from_outside archive "$1" "$scratch/unpacked" "-DCMAKE_PREFIX_PATH=$scratch/unpacked"
}

route_fetch() {
  # A repository of the working tree, so that what is not yet committed is tested too.
  local git=(git --git-dir "$scratch/tensorcall.git" --work-tree "$root" -C "$root") programs
  git init --quiet --bare --initial-branch main "$scratch/tensorcall.git"
  "${git[@]}" add --all
  "${git[@]}" -c user.name=test -c user.email=test@localhost -c commit.gpgSign=false \
    commit --quiet --message 'The working tree'
  use_from_outside fetch "$1" "$scratch/fetch" "-DTENSORCALL_GIT_URL=file://$scratch/tensorcall.git"
  programs=$(find "$scratch/fetch/_deps/tensorcall-build" -type f -perm -u+x ! -name 'lib*.so*')
  [[ ! $programs ]] || fail "FetchContent built programs of tensorcall's own: $programs"
}

# Runs the mixed workers of the routes $1 and $2 as one job.
mix() {
  # shellcheck disable=SC2016  # Each worker's shell expands these.
  timeout 120 "$scratch/moved here/bin/tensorcall-run" --nproc-per-node 2 \
    sh -c 'shift "$RANK" && exec "$1"' sh "$scratch/$1/mixed" "$scratch/$2/mixed"
  say "$1 with $2: passed"
}

test_install_routes() {
  local compiler=${CXX:-c++} other=${OTHER_CXX:-}
  (($# == 0)) || fail "--install takes no arguments"
  [[ $other ]] || other=$(other_compiler "$compiler") ||
    fail "--install needs both GCC and Clang. Install the other, or name it in OTHER_CXX."
  build tensorcall tensorcall_collectives tensorcall_tools

  scratch=$(cd "$(mktemp -d)" && pwd -P)
  trap 'rm -rf "$scratch"' EXIT
  export CCACHE_BASEDIR=$scratch
  cp -R "$root/tests/package/outside" "$scratch/project"
  cp -R "$root"/examples/{common,rl_cartpole} "$scratch/project"

  route_install "$compiler"
  route_archive "$other"
  mix install archive
  route_fetch "$other"
  mix fetch install
}
