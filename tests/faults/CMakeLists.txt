tensorcall_add_test(fault_tests
  SOURCES cancel_test.cpp child_test.cpp connection_test.cpp dynamic_test.cpp exit_test.cpp
    fairness_test.cpp loss_test.cpp memory_test.cpp pressure_test.cpp
  LIBRARIES tensorcall_test_probes OWN_MAIN EVERY_SETUP TIMEOUT 300)
