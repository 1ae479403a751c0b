tensorcall_add_test(transport_tests NO_TORCH SOURCES
  buffer_pool_test.cpp environment_test.cpp handshake_test.cpp heartbeat_test.cpp manifest_test.cpp
  process_group_test.cpp shared_snapshot_test.cpp store_test.cpp)
if(TENSORCALL_WITH_TENSORPIPE)
  target_sources(transport_tests PRIVATE
    direct_reads_test.cpp link_test.cpp multiplexer_test.cpp resequencer_test.cpp ring_test.cpp)
endif()
