# Runs PROGRAM, which must succeed and print what the file EXPECTED holds.
cmake_minimum_required(VERSION 3.25)

execute_process(COMMAND "${PROGRAM}" OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
file(READ "${EXPECTED}" expected)
if(NOT printed STREQUAL expected)
  message(FATAL_ERROR "The page shows:\n${expected}and its program printed:\n${printed}")
endif()
