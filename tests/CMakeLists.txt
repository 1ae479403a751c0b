tensorcall_require(Catch2 libcatch2-dev 3)
tensorcall_complete_vendored_catch2()
include(Catch)

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/CTestCustom.cmake" @ONLY CONTENT [[
set(CTEST_CUSTOM_POST_TEST "'@PROJECT_SOURCE_DIR@/scripts/skipped_tests.sh' '@PROJECT_BINARY_DIR@'")
]])

# Links the library's objects again, as tensorcall_<variant>, with every symbol exported. A variant
# has the library's soname, so LD_PRELOAD puts either in the other's place.
function(add_library_variant variant objects)
  set(target tensorcall_${variant})
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target}
    PRIVATE "${objects}" OpenSSL::Crypto tensorcall_network $<TARGET_NAME_IF_EXISTS:tensorcall::torch_cuda> ${CMAKE_DL_LIBS}
    PUBLIC tensorcall::torch tensorcall::pfr Threads::Threads)
  add_dependencies(${target} tensorcall)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "${header_root}")
  get_target_property(soversion tensorcall SOVERSION)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME tensorcall SOVERSION ${soversion}
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${variant}"
    BUILD_RPATH "${PROJECT_BINARY_DIR}/lib")  # The plug-ins are there.
endfunction()

# Tests link this one, since they reach into parts that the library does not export.
file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/internals.cpp" CONTENT "")
add_library_variant(internals "$<TARGET_OBJECTS:tensorcall>" "${CMAKE_CURRENT_BINARY_DIR}/internals.cpp")
if(TENSORCALL_WITH_TENSORPIPE)
  # This one is what -DTENSORCALL_WITH_TENSORPIPE=OFF builds.
  add_library_variant(without_tensorpipe "$<FILTER:$<TARGET_OBJECTS:tensorcall>,EXCLUDE,unity_tensorpipe>"
    "${PROJECT_SOURCE_DIR}/transport/tensorpipe/without_tensorpipe.cpp")
endif()

# What every test, and every library of test support, is compiled with.
add_library(tensorcall_test_settings INTERFACE)
target_link_libraries(tensorcall_test_settings INTERFACE tensorcall_internals Catch2::Catch2)
target_include_directories(tensorcall_test_settings INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(tensorcall_test_settings INTERFACE
  TENSORCALL_WITH_TENSORPIPE=$<BOOL:${TENSORCALL_WITH_TENSORPIPE}>)
target_compile_options(tensorcall_test_settings INTERFACE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>
  # GCC collects its garbage from 128 MiB on, which costs a seventh of its time and frees little.
  $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=2097152>)

# Lets Open MPI run as root and with more ranks than cores, over shared memory alone.
set(TENSORCALL_MPI_TEST_ENVIRONMENT
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=^tcp,ofi,uct)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()

# tests/api uses every public name, so it shows that the library itself exports enough.
if(LINUX)
  add_test(NAME api.exported COMMAND api_tests)
  set_tests_properties(api.exported PROPERTIES LABELS api TIMEOUT 300
    ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:tensorcall>")
endif()

# All that scripts/gpu_check.sh runs.
if(TARGET device_examples_test)
  add_custom_target(gpu_check)
  add_dependencies(gpu_check device_tests device_examples_test)
endif()
