tensorcall_add_test(coordination_tests
  SOURCES broadcast_test.cpp names_test.cpp queue_test.cpp stream_test.cpp
  LIBRARIES tensorcall_test_probes OWN_MAIN EVERY_SETUP TIMEOUT 300)
tensorcall_run_on_setup(coordination_tests.slow default 600 coordination_tests "[slow]")
set_tests_properties(coordination_tests.slow PROPERTIES LABELS slow)
