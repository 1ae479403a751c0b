# Sourced by ./dev, which sets $root, $verb and $python_fits: installs the toolchain, and drives
# CMake with it.

mkdir -p "$root/.deps"
deps=$(cd "$root/.deps" && pwd -P)
conda_tool=$(type -P micromamba || type -P mamba || type -P conda || true)
torch_wheel='torch==2.16.*'
cmake_flags=()
build_dir=$root/build
package_python=  # The Python for which the package is built, once a verb has asked for it.
cuda=  # "-cuda" under --cuda: the suffix of its files and folders.

say() { echo "dev: $*" >&2; }

use_cuda() {
  cuda=-cuda
  build_dir+=$cuda
  cmake_flags+=(-DTENSORCALL_WITH_CUDA=ON -DTENSORCALL_WITH_NCCL=ON)
  # Building needs no driver, and conda would refuse the packages without one.
  export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.0}
}

# Makes the conda environment $1 match the file $2, of which it keeps a copy to compare with.
sync_conda_environment() {
  local prefix=$1 file=$2 action=(env create --yes)
  cmp -s "$file" "$prefix/environment.yml" && return
  say "installing ${file#"$root"/} into $prefix"
  if [[ -d $prefix/conda-meta ]]; then
    action=(install --yes)
    [[ $conda_tool != */conda ]] || action=(env update)
  fi
  "$conda_tool" "${action[@]}" --quiet --prefix "$prefix" --file "$file" >&2 || return
  cp "$file" "$prefix/environment.yml"
}

use_conda_toolchain() {
  local prefix=$deps/env$cuda
  sync_conda_environment "$prefix" "$root/environment$cuda.yml"
  export PATH=$prefix/bin:$PATH CXX=${CXX:-$prefix/bin/g++}
  export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$prefix
  # The code is free of warnings under the pinned compiler, and one setting for all verbs saves a
  # rebuild between them.
  [[ $CXX != "$deps"/* ]] || werror=ON
}

# Makes the virtual environment $1 hold the packages that follow.
sync_venv() {
  local prefix=$1 && shift
  [[ -f $prefix/packages && $(<"$prefix/packages") == "$*" ]] && return
  say "installing $* into $prefix"
  python3 -m venv "$prefix" || {
    say "this needs Python 3 with its venv module (Debian: python3-venv)"
    return 1
  }
  # A caller that goes on after a failure has turned `set -e` off, and must find no empty environment.
  "$prefix/bin/pip" install --quiet "$@" >&2 || {
    [[ -f $prefix/packages ]] || rm -rf "$prefix"
    return 1
  }
  echo "$*" >"$prefix/packages"
}

prefix_path_has_torch() {
  local IFS=: prefix
  for prefix in ${CMAKE_PREFIX_PATH:-}; do
    [[ -f $prefix/share/cmake/Torch/TorchConfig.cmake || -f $prefix/Torch/TorchConfig.cmake ]] && return
  done
  return 1
}

# Whether the system's compiler finds the header $1, by itself or in CMAKE_PREFIX_PATH.
has_header() {
  local IFS=: prefix flags=(-std=c++20)
  for prefix in ${CMAKE_PREFIX_PATH:-}; do flags+=("-I$prefix/include"); done
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${CXX:-c++}" "${flags[@]}" -E -x c++ - &>/dev/null
}

# Names all that the system lacks at once, and before gigabytes are downloaded.
require_system_packages() {
  local packages=() boost=libboost-dev catch2=libcatch2-dev lacks_catch2=
  if grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then boost=libboost1.81-dev catch2=; fi
  python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
  if [[ $python_fits && $verb =~ ^(test|python|lint|bench)$ ]]; then
    [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
      packages+=(python3-dev)
  fi
  has_header concepts || packages+=(g++)
  has_header openssl/hmac.h || packages+=(libssl-dev)
  has_header uv.h || packages+=(libuv1-dev)
  has_header pcre2.h || packages+=(libpcre2-dev)
  has_header boost/pfr/core.hpp || packages+=("$boost")
  has_header nlohmann/json.hpp || packages+=(nlohmann-json3-dev)
  has_header CLI/CLI.hpp || packages+=(libcli11-dev)
  has_header zlib.h || packages+=(zlib1g-dev)
  [[ $verb != lint ]] || type -P shellcheck >/dev/null || packages+=(shellcheck)
  if [[ $tests == ON ]] && ! has_header catch2/catch_test_macros.hpp; then
    if [[ $catch2 ]]; then packages+=("$catch2"); else lacks_catch2=1; fi
  fi
  [[ ${packages[*]:-} || $lacks_catch2 ]] || return 0

  [[ ! ${packages[*]:-} ]] || say "packages are missing. On Debian: apt install ${packages[*]}"
  [[ ! $lacks_catch2 ]] || say "the tests need Catch2 3, which Debian 12 does not package." \
    "Install it from its source, and add its prefix to CMAKE_PREFIX_PATH."
  say "or put micromamba on the PATH, and ./dev installs everything itself"
  exit 1
}

use_system_toolchain() {
  local packages=('cmake==4.*' 'ninja==1.*') tests=OFF wheel
  # Only these verbs need Catch2 3, which older systems do not package.
  if [[ $verb == test || $verb == lint ]]; then tests=ON; fi
  cmake_flags+=("-DTENSORCALL_BUILD_TESTS=$tests")
  [[ $verb == format || $verb == exec ]] || require_system_packages
  if [[ $verb == lint || $verb == format || -x $deps/venv/bin/clang-tidy ]]; then
    packages+=('clang-format==22.*' 'clang-tidy==22.*' 'ruff==0.16.*')
  fi
  if prefix_path_has_torch; then
    sync_venv "$deps/venv" "${packages[@]}"
  else
    sync_venv "$deps/venv" "${packages[@]}" "$torch_wheel"
    wheel=$("$deps/venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
    export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$wheel
  fi
  export PATH=$deps/venv/bin:$PATH
}

use_ccache() {
  export CCACHE_DIR=${CCACHE_DIR:-$deps/ccache} CCACHE_BASEDIR=$root
  export CCACHE_DEPEND=1  # A miss then costs no extra run of the preprocessor.
  # Without these, ccache refuses precompiled headers.
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  cmake_flags+=("-DCMAKE_CXX_COMPILER_LAUNCHER=$(type -P ccache || true)")
}

use_toolchain() {
  werror=OFF
  if [[ -n ${CI:-} || $verb == test ]]; then werror=ON; fi
  if [[ $conda_tool ]]; then use_conda_toolchain; else use_system_toolchain; fi
  use_ccache
}

use_bench_python() {
  local prefix=$deps/bench$cuda
  if [[ $conda_tool && ! $cuda ]]; then
    sync_conda_environment "$prefix" "$root/bench/environment.yml"
  else
    # The wheel is a CUDA build.
    sync_venv "$prefix" "$torch_wheel" numpy cloudpickle gymnasium pytest expecttest mypy
  fi
  bench_python=$prefix/bin/python
}

# Adds the Python package to the build, and lets $bench_python import it from there.
use_python_package() {
  use_bench_python
  package_python=$bench_python
  export PYTHONPATH=$build_dir/python${PYTHONPATH:+:$PYTHONPATH}
}

use_python_package_if_it_fits() {
  if [[ $python_fits ]]; then
    use_python_package
  else
    say "leaving the Python package out, since ./dev has no Python for this libtorch"
  fi
}

# Configures $build_dir, unless it already is. Another compiler or search path starts it afresh,
# since CMake would keep what it found before.
configure() {
  local stamp=$build_dir/dev-settings toolchain="${CXX:-} $CMAKE_PREFIX_PATH" fresh=()
  local flags=("${cmake_flags[@]}" "-DTENSORCALL_WERROR=$werror")
  local settings=$toolchain$'\n'${flags[*]} lacks_python=
  # CMake remembers the package, so a verb that does not need it changes nothing.
  if [[ $package_python ]]; then
    flags+=(-DTENSORCALL_BUILD_PYTHON=ON "-DPython_EXECUTABLE:FILEPATH=$package_python")
    grep -qsx TENSORCALL_BUILD_PYTHON:BOOL=ON "$build_dir/CMakeCache.txt" || lacks_python=1
  fi
  if [[ -f $stamp && -f $build_dir/build.ninja ]]; then
    [[ $(<"$stamp") != "$settings" || $lacks_python ]] || return 0
    [[ $(head -n 1 "$stamp") == "$toolchain" ]] || fresh=(--fresh)
  else
    fresh=(--fresh)
  fi
  rm -f "$stamp"
  cmake -S "$root" -B "$build_dir" --preset default --log-level=WARNING \
    ${fresh[@]+"${fresh[@]}"} "${flags[@]}" >&2
  echo "$settings" >"$stamp"
}

# Ninja's default runs more compilers than there are cores, and each takes over a gigabyte.
build_jobs() { echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}"; }

build() {
  configure
  cmake --build "$build_dir" --parallel "$(build_jobs)" --target "${@:-all}" >&2
}

run_tests() {
  cd "$root" && exec ctest --preset default --test-dir "$build_dir" "$@"
}

# Builds bin/bench_grpc, with conda-forge's gRPC or else the system's.
build_grpc_peer() {
  local tree=$build_dir/grpc
  [[ ! $conda_tool ]] || sync_conda_environment "$deps/grpc" "$root/bench/grpc/environment.yml" || return
  [[ -f $tree/build.ninja ]] ||
    cmake -S "$root/bench/grpc" -B "$tree" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
      "-DCMAKE_CXX_COMPILER_LAUNCHER=$(type -P ccache || true)" "-DCMAKE_PREFIX_PATH=$deps/grpc" \
      "-DCMAKE_RUNTIME_OUTPUT_DIRECTORY=$build_dir/bin" >&2 || return
  cmake --build "$tree" --parallel "$(build_jobs)" >&2
}
