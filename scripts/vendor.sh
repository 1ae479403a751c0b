# Sourced by ./dev for `vendor`. It copies what a build needs beside a compiler, CMake and libtorch
# out of the conda environment, into a prefix that cmake/TensorcallVendor.cmake finds.

# Prints the headers of Boost that the sources reach, as paths from the prefix $1. Boost is too
# large to be copied whole.
boost_headers() {
  git -C "$root" grep -hE '^#include <boost/' -- '*.h' '*.cpp' | sort -u |
    "$CXX" -std=c++20 -isystem "$1/include" -M -x c++ - | grep -oE 'include/boost/[^ ]+' | sort -u
}

vendor() {
  local from=$deps/env$cuda to=$root/.vendor most_mib=30 library mib
  rm -rf "$to"
  mkdir -p "$to/runtime"
  (
    cd "$from"
    # Which of Boost's config/ and pfr/ headers are read depends on the compiler.
    cp -RP --parents -t "$to" include/{catch2,CLI,nlohmann,openssl,pcre2.h,uv,uv.h,zconf.h,zlib.h} \
      include/boost/{config,pfr} lib/lib{Catch2,Catch2Main,crypto,pcre2-8,ssl,uv,z}.so* \
      lib/cmake/Catch2 share/cmake/{CLI11,nlohmann_json}
    boost_headers "$from" | xargs cp --parents -t "$to"
    cp -L lib/libstdc++.so.6 "$to/runtime"
  )
  for library in "$to"/lib/lib*.so* "$to"/runtime/*; do
    [[ -L $library ]] || "$("$CXX" -print-prog-name=strip)" --strip-unneeded "$library"
  done
  mib=$(du -sm "$to" | cut -f 1)
  say "$to holds $mib MiB"
  if ((mib > most_mib)); then
    say "that is more than the $most_mib MiB that the manual promises"
    exit 1
  fi
}
