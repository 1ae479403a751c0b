if(NOT TARGET tensorcall-run)
  return()
endif()

add_executable(self_spawning self_spawning.cpp)
target_link_libraries(self_spawning PRIVATE tensorcall)
tensorcall_enable_warnings(self_spawning)

tensorcall_add_test(launch_tests SOURCES launch_test.cpp
  LIBRARIES tensorcall_test_programs NO_TORCH TIMEOUT 60)
add_dependencies(launch_tests self_spawning tensorcall-run)
target_compile_definitions(launch_tests PRIVATE
  "LAUNCHER_PATH=\"$<TARGET_FILE:tensorcall-run>\""
  "SELF_SPAWNING_PATH=\"$<TARGET_FILE:self_spawning>\"")
