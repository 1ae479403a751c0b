# How this project's own programs and tests are declared.

# find_package(<package> <arguments>...), with an error that says what to install.
macro(tensorcall_require package debian_package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    string(REGEX MATCH "^[0-9.]+" version "${ARGN}")
    string(STRIP "${package} ${version}" wanted)
    string(TOLOWER ${package} conda_package)
    message(FATAL_ERROR
      "tensorcall needs ${wanted}. Install it (Debian 13: ${debian_package}; conda-forge: "
      "${conda_package}) or add its prefix to CMAKE_PREFIX_PATH. With micromamba on the PATH, "
      "./dev installs everything itself.")
  endif()
endmacro()

function(tensorcall_enable_warnings target)
  target_compile_options(${target} PRIVATE $<IF:$<CXX_COMPILER_ID:MSVC>,/W4,-Wall$<SEMICOLON>-Wextra>)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${TENSORCALL_WERROR})
endfunction()

# Gives `target` a precompiled `header`. It is compiled once, by the target `owner`, with the flags
# of the interface library `settings`; a target with other -O or -f flags cannot use it.
function(_tensorcall_share_header target owner settings header)
  if(NOT TARGET ${owner})
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/${owner}.cpp" CONTENT "")
    add_library(${owner} OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/${owner}.cpp")
    target_link_libraries(${owner} PRIVATE ${settings})
    target_precompile_headers(${owner} PRIVATE "${header}")
    # ccache needs these to cache a file that uses a precompiled header.
    target_compile_options(${settings} INTERFACE
      $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>
      "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  endif()
  target_precompile_headers(${target} REUSE_FROM ${owner})
endfunction()

# tensorcall_add_program(<name> SOURCES <file>... [LIBRARIES <target>...] [TORCH_PCH])
#
# Builds bin/<name>, linked to tensorcall and CLI11. TORCH_PCH gives its sources a precompiled
# <torch/torch.h> that all programs share.
function(tensorcall_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "TORCH_PCH" "" "SOURCES;LIBRARIES")
  if(NOT TARGET tensorcall_program_settings)
    tensorcall_require(CLI11 libcli11-dev 2 GLOBAL)
    add_library(tensorcall_program_settings INTERFACE)
    target_link_libraries(tensorcall_program_settings INTERFACE tensorcall CLI11::CLI11)
  endif()

  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE tensorcall_program_settings ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin" UNITY_BUILD ON)
  tensorcall_enable_warnings(${name})
  if(arg_TORCH_PCH)
    _tensorcall_share_header(${name} tensorcall_program_pch tensorcall_program_settings
      <torch/torch.h>)
  endif()
endfunction()

# tensorcall_add_test(<name> SOURCES <file>... [LIBRARIES <target>...] [TIMEOUT <seconds>]
#                     [NO_TORCH] [OWN_MAIN] [ONE_PROCESS | EVERY_SETUP])
#
# Builds the Catch2 program tests/bin/<name>, unoptimised. Each test case becomes a CTest test with
# its tags as labels, which fails after TIMEOUT (default 120). Tests with longer ones start first.
# Includes start from tests/.
# Its sources share a precompiled tests/catch_and_torch.h, unless NO_TORCH is given.
# With OWN_MAIN, the sources or LIBRARIES supply main().
# With ONE_PROCESS, the whole program is one CTest test, whose cases can share a cluster.
# With EVERY_SETUP, the whole program is one CTest test for each way of moving messages: default,
# tcp and pipe. Cases tagged [slow] are left out, for tensorcall_run_on_setup.
function(tensorcall_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH;OWN_MAIN;ONE_PROCESS;EVERY_SETUP" "TIMEOUT" "SOURCES;LIBRARIES")
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 120)
  endif()

  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE tensorcall_test_settings ${arg_LIBRARIES})
  if(NOT arg_OWN_MAIN)
    target_link_libraries(${name} PRIVATE Catch2::Catch2WithMain)
  endif()
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin"
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  tensorcall_enable_warnings(${name})
  if(NOT arg_NO_TORCH)
    _tensorcall_share_header(${name} tensorcall_test_pch tensorcall_test_settings
      <catch_and_torch.h>)
  endif()
  if(arg_EVERY_SETUP)
    set(setups default)
    if(TENSORCALL_WITH_TENSORPIPE)
      list(APPEND setups tcp pipe process_group without_tensorpipe)
    endif()
    foreach(setup IN LISTS setups)
      tensorcall_run_on_setup(${name}.${setup} ${setup} ${arg_TIMEOUT} ${name} "~[slow]")
    endforeach()
  elseif(arg_ONE_PROCESS)
    tensorcall_run_on_setup(${name} default ${arg_TIMEOUT} ${name})
  else()
    catch_discover_tests(${name} DISCOVERY_MODE PRE_TEST ADD_TAGS_AS_LABELS
      PROPERTIES TIMEOUT ${arg_TIMEOUT} COST ${arg_TIMEOUT})
  endif()
endfunction()

# tensorcall_run_on_setup(<test> <default|tcp|pipe|process_group|staged|without_tensorpipe> <timeout> <command>...)
function(tensorcall_run_on_setup test setup timeout)
  set(variable_for_tcp TENSORCALL_SAME_HOST_SHORTCUTS=0)
  set(variable_for_pipe TENSORCALL_PIPE_EVERYTHING=1)
  set(variable_for_process_group TENSORCALL_BACKEND=process_group)
  set(variable_for_staged TENSORCALL_DEVICE_CHANNELS=0)
  set(variable_for_without_tensorpipe "LD_PRELOAD=$<TARGET_FILE:tensorcall_without_tensorpipe>")
  add_test(NAME ${test} COMMAND ${ARGN})
  set_tests_properties(${test} PROPERTIES
    ENVIRONMENT "${variable_for_${setup}}" LABELS ${setup} TIMEOUT ${timeout} COST ${timeout})
endfunction()
