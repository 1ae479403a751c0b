tensorcall_require(CLI11 libcli11-dev 2)
add_library(bench_harness STATIC harness.cpp)
target_compile_features(bench_harness PUBLIC cxx_std_20)
target_link_libraries(bench_harness PRIVATE CLI11::CLI11)
# Nothing in it is timed, and optimising CLI11 is slow.
target_compile_options(bench_harness PRIVATE -O0)
tensorcall_enable_warnings(bench_harness)

tensorcall_add_program(bench_worker SOURCES growth.cpp worker.cpp LIBRARIES bench_harness)
tensorcall_add_program(bench_data_parallel
  SOURCES data_parallel_worker.cpp LIBRARIES bench_harness TORCH_PCH)

add_executable(bench_floors floors.cpp)
target_link_libraries(bench_floors PRIVATE bench_harness)
set_target_properties(bench_floors PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
tensorcall_enable_warnings(bench_floors)

# run.py times this file's compilation, with the command that it finds in compile_commands.json.
add_library(bench_one_call OBJECT one_call.cpp)
target_link_libraries(bench_one_call PRIVATE tensorcall)
set_target_properties(bench_one_call PROPERTIES EXPORT_COMPILE_COMMANDS ON)
tensorcall_enable_warnings(bench_one_call)

add_custom_target(bench)
add_dependencies(bench bench_worker bench_data_parallel bench_floors bench_one_call)
if(TARGET rl_cartpole)
  tensorcall_add_program(bench_cartpole_alone
    SOURCES cartpole_alone.cpp LIBRARIES bench_harness cartpole)
  add_dependencies(bench rl_cartpole bench_cartpole_alone)
endif()
