# Every program declared here is installed.
tensorcall_add_program(tensorcall-run SOURCES run.cpp)
