tensorcall_add_test(autograd_tests
  SOURCES
    backward_test.cpp
    checkpoint_test.cpp
    context_test.cpp
    failure_test.cpp
    features_test.cpp
    pass_test.cpp
    context_tracker_test.cpp
    workers.cpp
  LIBRARIES tensorcall_test_probes
  OWN_MAIN
  EVERY_SETUP
  TIMEOUT 400)
