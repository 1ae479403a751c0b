# Finds libtorch, and defines the target tensorcall::torch and TensorcallTorch_{ROOT_DIR, VERSION,
# HAS_TENSORPIPE}.
#
# It looks where find_package(Torch) does, and takes the same libtorch as a project that has
# already called that. It does not run TorchConfig.cmake: conda's warns about libraries that are
# not needed, and a CUDA wheel's demands the CUDA toolkit even of a program with no CUDA code.

set(_tensorcall_oldest_torch 2.10)

# A libtorch that the project names comes first, then the one that an installed tensorcall was built
# with, and only then one that happens to be on the PATH or in the system.
find_path(Torch_DIR TorchConfig.cmake
  HINTS ${Torch_ROOT} ENV Torch_ROOT ENV Torch_DIR "${TENSORCALL_BUILT_WITH_TORCH}"
  PATH_SUFFIXES share/cmake/Torch Torch
  DOC "The folder that holds libtorch's TorchConfig.cmake")
if(NOT EXISTS "${Torch_DIR}/TorchConfig.cmake")
  message(FATAL_ERROR
    "tensorcall needs libtorch ${_tensorcall_oldest_torch} or newer, and found none. Add the "
    "folder that holds its include/, lib/ and share/ to CMAKE_PREFIX_PATH.")
endif()
get_filename_component(TensorcallTorch_ROOT_DIR "${Torch_DIR}/../../.." ABSOLUTE)

block(PROPAGATE TensorcallTorch_VERSION TensorcallTorch_HAS_TENSORPIPE)
  set(root "${TensorcallTorch_ROOT_DIR}")

  include("${Torch_DIR}/TorchConfigVersion.cmake" OPTIONAL)
  set(TensorcallTorch_VERSION "${PACKAGE_VERSION}")
  if(NOT PACKAGE_VERSION VERSION_GREATER_EQUAL _tensorcall_oldest_torch)
    message(FATAL_ERROR
      "tensorcall needs libtorch ${_tensorcall_oldest_torch} or newer, and the one in ${root} is "
      "version ${PACKAGE_VERSION}. Put a newer one first in CMAKE_PREFIX_PATH, and configure "
      "again with --fresh.")
  endif()

  set(TensorcallTorch_HAS_TENSORPIPE OFF)
  if(EXISTS "${root}/include/tensorpipe/tensorpipe.h")
    set(TensorcallTorch_HAS_TENSORPIPE ON)
  endif()

  foreach(name IN ITEMS torch torch_cpu c10)
    find_library(${name}_file ${name} PATHS "${root}/lib" NO_DEFAULT_PATH NO_CACHE)
    if(NOT ${name}_file)
      message(FATAL_ERROR "The libtorch in ${root} has no library ${name} in lib/.")
    endif()
  endforeach()
  if(LINUX)
    # No symbol comes from libtorch.so itself, but loading it is what registers CUDA's kernels.
    set(torch_file "-Wl,--push-state,--no-as-needed,\"${torch_file}\",--pop-state")
  endif()

  if(NOT TARGET tensorcall::torch)
    add_library(tensorcall::torch INTERFACE IMPORTED GLOBAL)
    target_include_directories(tensorcall::torch INTERFACE
      "${root}/include" "${root}/include/torch/csrc/api/include")
    target_link_libraries(tensorcall::torch INTERFACE
      "${torch_file}" "${torch_cpu_file}" "${c10_file}")
  endif()
endblock()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(TensorcallTorch
  REQUIRED_VARS TensorcallTorch_ROOT_DIR VERSION_VAR TensorcallTorch_VERSION)
