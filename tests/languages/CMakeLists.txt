if(NOT TARGET tensorcall_python)
  return()
endif()

# The C++ side of python/tests/test_languages.py, which finds it beside the package.
add_executable(cpp_peer cpp_peer.cpp)
target_link_libraries(cpp_peer PRIVATE tensorcall)
target_compile_options(cpp_peer PRIVATE -O0)
set_target_properties(cpp_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python")
tensorcall_enable_warnings(cpp_peer)
