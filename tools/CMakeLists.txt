# The library does these programs' work, and optimising CLI11 takes longer than compiling it.
add_compile_options($<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

# Every program declared here is installed.
tensorcall_add_program(tensorcall-run SOURCES run.cpp)
tensorcall_add_program(tensorcall-status SOURCES status.cpp status_text.cpp)
tensorcall_add_program(tensorcall-trace SOURCES trace.cpp)
