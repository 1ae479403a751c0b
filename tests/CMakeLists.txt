tensorcall_require(Catch2 libcatch2-dev 3)
tensorcall_complete_vendored_catch2()
include(Catch)

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/CTestCustom.cmake" @ONLY CONTENT [[
set(CTEST_CUSTOM_POST_TEST "'@PROJECT_SOURCE_DIR@/scripts/skipped_tests.sh' '@PROJECT_BINARY_DIR@'")
]])

# What every test, and every library of test support, is compiled with.
add_library(tensorcall_test_settings INTERFACE)
target_link_libraries(tensorcall_test_settings INTERFACE tensorcall Catch2::Catch2)
target_include_directories(tensorcall_test_settings INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(tensorcall_test_settings INTERFACE
  TENSORCALL_WITH_TENSORPIPE=$<BOOL:${TENSORCALL_WITH_TENSORPIPE}>)
target_compile_options(tensorcall_test_settings INTERFACE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

# The library as -DTENSORCALL_WITH_TENSORPIPE=OFF builds it, linked from the same objects. It has the
# same soname, so LD_PRELOAD puts it in the other's place.
if(TENSORCALL_WITH_TENSORPIPE)
  add_library(tensorcall_without_tensorpipe SHARED
    "${PROJECT_SOURCE_DIR}/transport/tensorpipe/without_tensorpipe.cpp")
  target_link_libraries(tensorcall_without_tensorpipe PRIVATE
    "$<FILTER:$<TARGET_OBJECTS:tensorcall>,EXCLUDE,unity_tensorpipe>"
    tensorcall::torch tensorcall::pfr OpenSSL::Crypto ${CMAKE_DL_LIBS})
  add_dependencies(tensorcall_without_tensorpipe tensorcall)
  target_compile_features(tensorcall_without_tensorpipe PRIVATE cxx_std_20)
  target_include_directories(tensorcall_without_tensorpipe PRIVATE "${header_root}")
  get_target_property(soversion tensorcall SOVERSION)
  set_target_properties(tensorcall_without_tensorpipe PROPERTIES
    OUTPUT_NAME tensorcall SOVERSION ${soversion}
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/without_tensorpipe")
endif()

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

# All that scripts/gpu_check.sh runs.
if(TARGET device_examples_test)
  add_custom_target(gpu_check)
  add_dependencies(gpu_check device_tests device_examples_test)
endif()
