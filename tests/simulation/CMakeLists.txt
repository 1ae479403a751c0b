if(NOT LINUX OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

# Every lock and every message goes through this code, so unlike the tests it is optimised.
add_library(tensorcall_test_simulator OBJECT EXCLUDE_FROM_ALL network.cpp scheduler.cpp libc.cpp)
target_link_libraries(tensorcall_test_simulator PUBLIC tensorcall ${CMAKE_DL_LIBS})
target_include_directories(tensorcall_test_simulator PRIVATE ..)
target_compile_options(tensorcall_test_simulator PRIVATE -O2)
tensorcall_enable_warnings(tensorcall_test_simulator)

tensorcall_add_test(simulation_tests
  SOURCES schedule.cpp schedules_test.cpp simulated_cluster.cpp
    backward_scenario.cpp calls_scenario.cpp flow_control_scenario.cpp references_scenario.cpp
    stopping_scenario.cpp turns_scenario.cpp
  LIBRARIES tensorcall_test_simulator tensorcall_test_probes OWN_MAIN ONE_PROCESS TIMEOUT 600)
