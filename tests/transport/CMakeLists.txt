tensorcall_add_test(transport_tests SOURCES buffer_pool_test.cpp manifest_test.cpp pulse_test.cpp NO_TORCH)
if(TENSORCALL_WITH_TENSORPIPE)
  target_sources(transport_tests PRIVATE handshake_test.cpp resequencer_test.cpp ring_test.cpp)
endif()
