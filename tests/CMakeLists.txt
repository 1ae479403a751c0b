tensorcall_require(Catch2 libcatch2-dev 3)
include(Catch)

# What every test, and every library of test support, is compiled with.
add_library(tensorcall_test_settings INTERFACE)
target_link_libraries(tensorcall_test_settings INTERFACE tensorcall Catch2::Catch2)
target_include_directories(tensorcall_test_settings INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(tensorcall_test_settings INTERFACE
  TENSORCALL_WITH_TENSORPIPE=$<BOOL:${TENSORCALL_WITH_TENSORPIPE}>)
target_compile_options(tensorcall_test_settings INTERFACE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
