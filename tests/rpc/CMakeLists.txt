add_executable(other_binary other_binary.cpp)
target_link_libraries(other_binary PRIVATE tensorcall_test_settings)
tensorcall_enable_warnings(other_binary)

tensorcall_add_test(rpc_tests
  SOURCES
    argument_test.cpp call_test.cpp exception_test.cpp fault_test.cpp
    group_test.cpp idle_test.cpp object_test.cpp port_test.cpp reference_test.cpp stop_test.cpp
    traffic_test.cpp turn_test.cpp two_binaries_test.cpp value_test.cpp
  LIBRARIES tensorcall_test_probes OWN_MAIN EVERY_SETUP TIMEOUT 300)
add_dependencies(rpc_tests other_binary)
target_compile_definitions(rpc_tests PRIVATE OTHER_BINARY_PATH="$<TARGET_FILE:other_binary>")

foreach(setup IN ITEMS default tcp process_group)
  tensorcall_run_on_setup(rpc_tests.slow.${setup} ${setup} 600 rpc_tests "[slow]")
  # Each needs 9 GiB of memory.
  set_tests_properties(rpc_tests.slow.${setup} PROPERTIES LABELS slow RESOURCE_LOCK memory)
  # Huge pages halve the time that libtorch takes to fill that memory.
  set_property(TEST rpc_tests.slow.${setup} APPEND PROPERTY ENVIRONMENT THP_MEM_ALLOC_ENABLE=1)
endforeach()
