# What docs/compatibility.md promises, pinned.

set(sources calls_test.cpp coordination_test.cpp monitoring_test.cpp references_test.cpp starting_test.cpp
  training_test.cpp checkpoints_test.cpp)
tensorcall_add_test(api_tests SOURCES ${sources} ONE_PROCESS)

set(pinned "-DROOT=${PROJECT_SOURCE_DIR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/pinned.cmake")
add_test(NAME api.variables COMMAND "${CMAKE_COMMAND}" "-DLAYERS=${TENSORCALL_LAYERS}" ${pinned})
if(TENSORCALL_BUILD_TOOLS AND TENSORCALL_BUILD_EXAMPLES)
  add_test(NAME api.flags COMMAND "${CMAKE_COMMAND}" "-DBIN=${PROJECT_BINARY_DIR}/bin" ${pinned})
endif()

find_program(TENSORCALL_CLANG_QUERY clang-query)
add_test(NAME api.every_name_is_used
  COMMAND "${CMAKE_COMMAND}" "-DQUERY=${TENSORCALL_CLANG_QUERY}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
    "-DINCLUDES=$<TARGET_PROPERTY:api_tests,INCLUDE_DIRECTORIES>"
    "-DDEFINITIONS=$<TARGET_PROPERTY:api_tests,COMPILE_DEFINITIONS>" "-DSOURCES=${sources}"
    "-DOUT=${CMAKE_CURRENT_BINARY_DIR}/names" -P "${CMAKE_CURRENT_SOURCE_DIR}/names.cmake")
set_tests_properties(api.every_name_is_used PROPERTIES SKIP_REGULAR_EXPRESSION "^skipped:" COST 300)

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES LABELS api TIMEOUT 300)
