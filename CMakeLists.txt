cmake_minimum_required(VERSION 3.25...4.1)
project(tensorcall
  VERSION 0.1.0
  DESCRIPTION "Typed remote calls, remote references and distributed autograd for libtorch"
  LANGUAGES CXX)

list(PREPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(CMakeDependentOption)
include(GNUInstallDirs)

option(TENSORCALL_BUILD_TOOLS "Build tensorcall-run and the other tools" ${PROJECT_IS_TOP_LEVEL})
option(TENSORCALL_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TENSORCALL_BUILD_BENCH "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TENSORCALL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TENSORCALL_BUILD_PYTHON "Build the Python package" OFF)
option(TENSORCALL_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Building tensorcall needs Clang 16 or newer, since older ones cannot compile "
    "libstdc++'s ranges. ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}.")
endif()

include(TensorcallLayout)
include(TensorcallVendor)
if(TENSORCALL_BUILD_PYTHON)
  include(TensorcallPython)
endif()
include(TensorcallDependencies)
include(TensorcallTargets)
tensorcall_require(OpenSSL libssl-dev COMPONENTS Crypto SSL)
tensorcall_require(nlohmann_json nlohmann-json3-dev 3.11)
cmake_dependent_option(TENSORCALL_WITH_TENSORPIPE "Build the TensorPipe backend" ON
  "LINUX;TensorcallTorch_HAS_TENSORPIPE" OFF)
message(STATUS "tensorcall: TensorPipe backend ${TENSORCALL_WITH_TENSORPIPE}")
include(TensorcallCuda)

add_library(tensorcall SHARED)
add_library(tensorcall::tensorcall ALIAS tensorcall)
set_target_properties(tensorcall PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  VISIBILITY_INLINES_HIDDEN ON
  WINDOWS_EXPORT_ALL_SYMBOLS ON)
target_compile_features(tensorcall PUBLIC cxx_std_20)
target_compile_options(tensorcall PRIVATE
  $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition> $<$<PLATFORM_ID:Linux>:-fno-plt>)
target_compile_definitions(tensorcall PRIVATE
  TENSORCALL_WITH_TENSORPIPE=$<BOOL:${TENSORCALL_WITH_TENSORPIPE}>
  TENSORCALL_WITH_CUDA=$<BOOL:${TENSORCALL_WITH_CUDA}>
  # c10d's headers are empty without these.
  USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(tensorcall
  PUBLIC tensorcall::torch tensorcall::pfr Threads::Threads
  PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json
    $<TARGET_NAME_IF_EXISTS:tensorcall::torch_cuda>)
tensorcall_enable_warnings(tensorcall)

# Each layer adds its sources to the one library.
foreach(layer IN LISTS TENSORCALL_LAYERS)
  add_subdirectory(${layer})
endforeach()

# Each layer is compiled as one file, since parsing libtorch's headers is most of the work. What calls
# TensorPipe stays apart, so that the tests can link a library without it.
set_target_properties(tensorcall PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources tensorcall SOURCES)
list(FILTER sources EXCLUDE REGEX "/launch/[^/]*$")  # It includes none of them.
foreach(source IN LISTS sources)
  cmake_path(RELATIVE_PATH source)
  string(REGEX MATCH "^(transport/tensorpipe|[a-z]+)" folder "${source}")
  cmake_path(GET folder FILENAME group)
  string(REPLACE wire agent group ${group})  # A call's way has many small steps of both to inline.
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
endforeach()

if(LINUX)
  set(exports "${PROJECT_BINARY_DIR}/exports.map")
  add_custom_command(TARGET tensorcall PRE_LINK VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DOUT=${exports}" -P "${PROJECT_SOURCE_DIR}/cmake/write_exports.cmake")
  target_link_options(tensorcall PRIVATE "LINKER:--version-script=${exports}")
endif()

# Headers sit beside their sources. Links give them the prefix that they have once installed.
set(header_root "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${header_root}/tensorcall")
foreach(entry IN LISTS TENSORCALL_LAYERS ITEMS tensorcall.h)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${entry}" "${header_root}/tensorcall/${entry}" SYMBOLIC)
endforeach()
configure_file(cmake/version.h.in "${header_root}/tensorcall/version.h" @ONLY)
target_include_directories(tensorcall PUBLIC "$<BUILD_INTERFACE:${header_root}>")

include(TensorcallInstall)

if(TENSORCALL_BUILD_TESTS)
  enable_testing()
endif()
foreach(part IN ITEMS tools python examples bench tests)
  string(TOUPPER ${part} PART)
  if(TENSORCALL_BUILD_${PART})
    add_subdirectory(${part})
  endif()
endforeach()
if(TENSORCALL_BUILD_TOOLS)
  tensorcall_install_tools()
endif()
