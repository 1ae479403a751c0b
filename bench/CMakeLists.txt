tensorcall_add_program(bench_worker SOURCES worker.cpp)

# run.py times this file's compilation, with the command that it finds in compile_commands.json.
add_library(bench_one_call OBJECT one_call.cpp)
target_link_libraries(bench_one_call PRIVATE tensorcall)
set_target_properties(bench_one_call PROPERTIES EXPORT_COMPILE_COMMANDS ON)
tensorcall_enable_warnings(bench_one_call)

add_custom_target(bench)
add_dependencies(bench bench_worker bench_one_call)
