# Every program declared here is installed.
tensorcall_add_program(tensorcall-run SOURCES run.cpp)
tensorcall_add_program(tensorcall-status SOURCES status.cpp status_text.cpp)
tensorcall_add_program(tensorcall-trace SOURCES trace.cpp)
