if(LINUX)
  tensorcall_add_test(security_tests
    SOURCES loopback_test.cpp sparse_test.cpp strangers_test.cpp token_test.cpp users_test.cpp
    LIBRARIES tensorcall_test_support OWN_MAIN NO_TORCH)
endif()
