# Defines the option TENSORCALL_WITH_CUDA and, where it is on, the target tensorcall::torch_cuda:
# libtorch's CUDA libraries, and the CUDA runtime with its headers.
#
# FindCUDAToolkit is not used, since it wants nvcc, and takes a toolkit of any release.

# Finds the runtime that `c10_cuda` loads and its headers, or sets `tensorcall_cuda_lack`.
function(_tensorcall_find_cuda_runtime c10_cuda)
  file(STRINGS "${c10_cuda}" soname REGEX "^libcudart[-0-9a-f]*\\.so\\.[0-9]+$" LIMIT_COUNT 1)
  if(NOT soname MATCHES "([0-9]+)$")
    set(tensorcall_cuda_lack "${c10_cuda} names no CUDA runtime" PARENT_SCOPE)
    return()
  endif()
  set(major ${CMAKE_MATCH_1})

  # conda keeps CUDA in libtorch's prefix, and pip in packages beside it.
  set(root "${TensorcallTorch_ROOT_DIR}")
  set(beside_torch "${root}" "${root}/../nvidia/cu${major}" "${root}/../nvidia/cuda_runtime")
  set(named ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT)
  set(usual ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda-${major} /usr/local/cuda /opt/cuda)
  set(target targets/${CMAKE_SYSTEM_PROCESSOR}-linux)

  find_path(TENSORCALL_CUDA_INCLUDE_DIR cuda_runtime_api.h
    HINTS ${named} ${beside_torch} PATHS ${usual}
    PATH_SUFFIXES include ${target}/include targets/sbsa-linux/include
    VALIDATOR _tensorcall_check_cuda_headers
    DOC "The folder that holds the CUDA Toolkit's cuda_runtime_api.h")
  find_library(TENSORCALL_CUDA_RUNTIME "${soname}"
    HINTS ${beside_torch} ${named} PATHS ${usual} PATH_SUFFIXES lib lib64 ${target}/lib
    DOC "The CUDA runtime library that libtorch loads")
  if(NOT TENSORCALL_CUDA_INCLUDE_DIR)
    set(tensorcall_cuda_lack
      "the headers of CUDA Toolkit ${major} were not found (set CUDAToolkit_ROOT)" PARENT_SCOPE)
  elseif(NOT TENSORCALL_CUDA_RUNTIME)
    set(tensorcall_cuda_lack "${soname} was not found (set CUDAToolkit_ROOT)" PARENT_SCOPE)
  endif()
endfunction()

# Refuses the headers of another release than `major`, and those of a runtime package that lack crt/.
function(_tensorcall_check_cuda_headers result folder)
  file(STRINGS "${folder}/cuda_runtime_api.h" version
    REGEX "^#define +CUDART_VERSION +${major}[0-9][0-9][0-9]$")
  if(NOT version OR NOT EXISTS "${folder}/crt/host_defines.h")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

block(PROPAGATE TENSORCALL_WITH_CUDA)
  foreach(name IN ITEMS torch_cuda c10_cuda)
    find_library(${name}_file ${name} PATHS "${TensorcallTorch_ROOT_DIR}/lib" NO_DEFAULT_PATH NO_CACHE)
  endforeach()
  if(NOT LINUX OR NOT torch_cuda_file OR NOT c10_cuda_file)
    set(tensorcall_cuda_lack "the libtorch in ${TensorcallTorch_ROOT_DIR} is no CUDA build for Linux")
  else()
    _tensorcall_find_cuda_runtime("${c10_cuda_file}")
  endif()

  if(tensorcall_cuda_lack AND TENSORCALL_WITH_CUDA)
    message(FATAL_ERROR "TENSORCALL_WITH_CUDA is on, but ${tensorcall_cuda_lack}.")
  endif()
  cmake_dependent_option(TENSORCALL_WITH_CUDA "Move CUDA tensors through CUDA's own channels" ON
    "NOT tensorcall_cuda_lack" OFF)
  if(tensorcall_cuda_lack)
    message(STATUS "tensorcall: CUDA OFF, since ${tensorcall_cuda_lack}")
  else()
    message(STATUS "tensorcall: CUDA ${TENSORCALL_WITH_CUDA}")
  endif()

  if(TENSORCALL_WITH_CUDA)
    add_library(tensorcall::torch_cuda INTERFACE IMPORTED GLOBAL)
    target_include_directories(tensorcall::torch_cuda INTERFACE "${TENSORCALL_CUDA_INCLUDE_DIR}")
    # Loading these registers CUDA's kernels and streams, whether or not a symbol comes from them.
    target_link_libraries(tensorcall::torch_cuda INTERFACE
      "-Wl,--push-state,--no-as-needed,\"${torch_cuda_file}\",\"${c10_cuda_file}\",--pop-state"
      "${TENSORCALL_CUDA_RUNTIME}" tensorcall::torch)
  endif()
endblock()
