# What ./dev installs into .deps/ for --cuda. It is whole, since conda's compiler always searches
# its own environment, and that of environment.yml holds another libtorch.
name: tensorcall-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.*=cuda130_mkl*
  - cuda-version=13.*
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64
  # libtorch's NCCL header includes these libraries' headers.
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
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
  - zlib=1.*
  - clang-format=22.*
  - clang-tools=22.*
  - clang-22  # holds the built-in headers that clang-tidy reads
  - ruff=0.16.*
  - shellcheck=0.11.*
