tensorcall_add_test(agent_tests
  SOURCES batch_test.cpp deferred_test.cpp future_test.cpp pool_test.cpp promise_test.cpp
    registry_test.cpp scope_test.cpp thread_state_test.cpp waiting_test.cpp
  LIBRARIES tensorcall_test_probes OWN_MAIN EVERY_SETUP TIMEOUT 300)

add_test(NAME agent_tests.compile_errors
  COMMAND "${CMAKE_COMMAND}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}"
    "-DFLAGS=$<$<STREQUAL:${CMAKE_CXX_COMPILER_ID},Clang>:-ferror-limit=0>"
    "-DINCLUDES=$<TARGET_PROPERTY:agent_tests,INCLUDE_DIRECTORIES>"
    "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/misuse.cpp"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/expect_errors.cmake")
set_tests_properties(agent_tests.compile_errors PROPERTIES LABELS "futures;errors" TIMEOUT 120)
