find_package(CLI11 2 REQUIRED)

# Flags, start-up and output, shared by the examples. Includes start from this folder.
add_library(examples_common STATIC
  common/chart.cpp
  common/command_line.cpp
  common/console.cpp
  common/devices.cpp
  common/invitation.cpp
  common/report.cpp
  common/start.cpp
  common/text.cpp)
target_include_directories(examples_common PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(examples_common PUBLIC tensorcall PRIVATE CLI11::CLI11)
set_target_properties(examples_common PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(examples_common)
# Optimising CLI11 takes several times as long as compiling it, and it runs once.
set_source_files_properties(common/command_line.cpp PROPERTIES
  COMPILE_OPTIONS $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

tensorcall_add_program(hello SOURCES hello.cpp)
add_subdirectory(apex_dqn)
add_subdirectory(dist_mnist)
add_subdirectory(gpt2_pipeline)
add_subdirectory(hybrid_parallel)
add_subdirectory(impala)
add_subdirectory(parameter_server)
add_subdirectory(pipeline_parallel)
add_subdirectory(rl_cartpole)
add_subdirectory(rnn_model_parallel)
