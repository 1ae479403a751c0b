if(NOT (LINUX AND TENSORCALL_WITH_TENSORPIPE))
  return()
endif()

tensorcall_require(CLI11 libcli11-dev 2)
add_executable(endurance chaos.cpp chaos_worker.cpp flood.cpp main.cpp soak.cpp usage.cpp)
target_link_libraries(endurance PRIVATE tensorcall_test_support CLI11::CLI11)
set_target_properties(endurance PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin" UNITY_BUILD ON)
tensorcall_enable_warnings(endurance)

# Short versions. docs/endurance.md has the long ones.
function(endurance_test name labels)
  add_test(NAME endurance.${name} COMMAND ${ARGN})
  set_tests_properties(endurance.${name} PROPERTIES
    ENVIRONMENT OMP_NUM_THREADS=1 LABELS "endurance;${labels}" SKIP_RETURN_CODE 77
    TIMEOUT 400 COST 400)
endfunction()

set(heartbeat_timeout 2000)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  set(heartbeat_timeout 6000)
endif()
set(chaos "heartbeats;peer_loss;dynamic_groups")
endurance_test(chaos "${chaos}" endurance chaos --faults 6 --heartbeat-timeout-ms ${heartbeat_timeout})
endurance_test(chaos_on_hosts "${chaos}" "${CMAKE_CURRENT_SOURCE_DIR}/on_hosts.sh"
  $<TARGET_FILE:endurance> --faults 10 --heartbeat-timeout-ms ${heartbeat_timeout})
endurance_test(soak leaks endurance soak --calls 100000 --references 10000)
endurance_test(flood flow_control endurance flood --mebibytes 128 --window-mebibytes 8)
