if(NOT TENSORCALL_BUILD_EXAMPLES)
  return()
endif()

tensorcall_add_test(examples_test
  SOURCES cartpole_test.cpp output_file_test.cpp program.cpp programs_test.cpp
  LIBRARIES cartpole)
target_compile_definitions(examples_test PRIVATE
  DATA_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/data"
  HELLO_PROGRAM="$<TARGET_FILE:hello>"
  CARTPOLE_PROGRAM="$<TARGET_FILE:rl_cartpole>")
add_dependencies(examples_test hello rl_cartpole)
