tensorcall_add_test(device_tests
  SOURCES
    devices.cpp
    placement_test.cpp
    stream_test.cpp
    training_test.cpp
  LIBRARIES tensorcall_test_probes tensorcall_late_device
  OWN_MAIN
  ONE_PROCESS
  TIMEOUT 300)

if(TENSORCALL_WITH_TENSORPIPE)
  target_sources(device_tests PRIVATE late_channels.cpp)
  set(setups tcp pipe process_group staged)
endif()

foreach(setup IN LISTS setups)
  tensorcall_run_on_setup(device_tests.${setup} ${setup} 300 device_tests)
endforeach()

# The same tests on a GPU. Without one, they report a skip.
foreach(setup IN LISTS setups ITEMS default)
  tensorcall_run_on_setup(device_tests.gpu.${setup} ${setup} 600 device_tests)
  set_property(TEST device_tests.gpu.${setup} APPEND PROPERTY ENVIRONMENT TENSORCALL_TEST_GPU=1)
  set_property(TEST device_tests.gpu.${setup} APPEND PROPERTY LABELS gpu)
  set_tests_properties(device_tests.gpu.${setup} PROPERTIES SKIP_RETURN_CODE 4)
endforeach()
