# The toolchain and libraries that ./dev installs into .deps/.
name: tensorcall
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.*=cpu_mkl*
  - gxx=14.*
  - cmake=4.*
  - ninja=1.*
  - ccache=4.*
  - openssl=3.*
  - libuv=1.*
  - pcre2=10.*
  - libboost-headers=1.91.*
  - nlohmann_json=3.*
  - catch2=3.*
  - cli11=2.*
  - openmpi=5.*
  - zlib=1.*
  - libmujoco=3.12.*  # for the example impala
  - clang-format=22.*
  - clang-tools=22.*
  - clang-22  # holds the built-in headers that clang-tidy reads
  - ruff=0.16.*
  - shellcheck=0.11.*
