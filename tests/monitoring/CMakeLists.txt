if(NOT (LINUX AND TENSORCALL_BUILD_TOOLS))
  return()
endif()

tensorcall_add_test(monitoring_tests
  SOURCES log_test.cpp stats_test.cpp status_test.cpp tools_test.cpp trace_test.cpp
  LIBRARIES tensorcall_test_probes tensorcall_test_programs OWN_MAIN ONE_PROCESS TIMEOUT 200)
target_compile_definitions(monitoring_tests PRIVATE
  STATUS_PROGRAM="$<TARGET_FILE:tensorcall-status>"
  TRACE_PROGRAM="$<TARGET_FILE:tensorcall-trace>")
add_dependencies(monitoring_tests tensorcall-status tensorcall-trace)
if(TENSORCALL_WITH_TENSORPIPE)
  tensorcall_run_on_setup(monitoring_tests.tcp tcp 200 monitoring_tests "[paths]")
  tensorcall_run_on_setup(monitoring_tests.process_group process_group 200 monitoring_tests
    "~[tools]")
endif()

if(TENSORCALL_BUILD_EXAMPLES)
  target_compile_definitions(monitoring_tests PRIVATE
    PIPELINE_PROGRAM="$<TARGET_FILE:pipeline_parallel>")
  add_dependencies(monitoring_tests pipeline_parallel)
  add_test(NAME monitoring.status_across_hosts
    COMMAND bash "${PROJECT_SOURCE_DIR}/examples/cluster/namespaces.sh" 3
      bash "${CMAKE_CURRENT_SOURCE_DIR}/on_hosts.sh" "${PROJECT_BINARY_DIR}/bin")
  set_tests_properties(monitoring.status_across_hosts PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 200)
endif()
