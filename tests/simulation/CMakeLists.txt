if(NOT LINUX)
  return()
endif()

# Every lock and every message goes through this code, so unlike the tests it is optimised.
add_library(tensorcall_test_simulator OBJECT EXCLUDE_FROM_ALL network.cpp scheduler.cpp)
target_link_libraries(tensorcall_test_simulator PUBLIC tensorcall_internals ${CMAKE_DL_LIBS})
target_include_directories(tensorcall_test_simulator PRIVATE ..)
target_compile_options(tensorcall_test_simulator PRIVATE -O2)
tensorcall_enable_warnings(tensorcall_test_simulator)

tensorcall_add_test(simulation_tests
  SOURCES
    context_test.cpp gather_test.cpp random_graph_test.cpp reference_test.cpp simulated_cluster.cpp
    stop_test.cpp timeout_test.cpp turn_test.cpp
  LIBRARIES tensorcall_test_simulator tensorcall_test_probes OWN_MAIN ONE_PROCESS TIMEOUT 600)

# A sanitizer replaces the same functions as libc.cpp. Under one, the tests above run on real threads
# and in real time, and those below, which need the scheduler, are left out.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
if("${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}}" MATCHES "-fsanitize")
  return()
endif()

target_sources(tensorcall_test_simulator PRIVATE libc.cpp)
target_sources(simulation_tests PRIVATE
  backward_scenario.cpp calls_scenario.cpp flow_control_scenario.cpp queues_scenario.cpp
  references_scenario.cpp schedule.cpp schedules_test.cpp stopping_scenario.cpp streams_scenario.cpp
  turns_scenario.cpp simulator_test.cpp)
foreach(shard RANGE 1)
  tensorcall_run_on_setup(simulation_tests.schedules.${shard} default 600
    simulation_tests "[schedules]" --shard-count 2 --shard-index ${shard})
endforeach()
