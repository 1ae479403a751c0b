tensorcall_add_test(startup_tests
  SOURCES fork_test.cpp limits_test.cpp locale_test.cpp rendezvous_test.cpp sandbox_test.cpp
    scale_test.cpp settings_test.cpp
  LIBRARIES tensorcall_test_support OWN_MAIN NO_TORCH)
if(TARGET tensorcall_mpi AND MPIEXEC_EXECUTABLE)
  add_dependencies(startup_tests tensorcall_mpi)
  add_test(NAME startup.fork_under_mpi
    COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:startup_tests> "[mpi]")
  set_tests_properties(startup.fork_under_mpi PROPERTIES
    ENVIRONMENT "${TENSORCALL_MPI_TEST_ENVIRONMENT}" LABELS mpi TIMEOUT 120)
endif()

if(NOT (LINUX AND TENSORCALL_BUILD_TOOLS AND TENSORCALL_BUILD_EXAMPLES))
  return()
endif()

add_executable(startup_probe probe.cpp)
target_link_libraries(startup_probe PRIVATE tensorcall_test_settings)
tensorcall_enable_warnings(startup_probe)

set(settings "BIN=${PROJECT_BINARY_DIR}/bin" "PROBE=$<TARGET_FILE:startup_probe>")
if(TENSORCALL_WITH_TENSORPIPE)
  list(APPEND settings "BACKENDS=tensorpipe process_group"
    "NO_TENSORPIPE=$<TARGET_FILE:tensorcall_without_tensorpipe>")
else()
  list(APPEND settings BACKENDS=process_group)
endif()

# scenario(<label> <function of scenarios.sh> [<argument>])
function(scenario label)
  list(JOIN ARGN . name)
  add_test(NAME startup.${name} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/scenarios.sh" ${ARGN})
  set_tests_properties(startup.${name} PROPERTIES
    ENVIRONMENT "${settings}" LABELS "startup;${label}" SKIP_RETURN_CODE 77 TIMEOUT 400 COST 400)
endfunction()

scenario(addressing advertises_the_route_to_the_store)
scenario(addressing obeys_an_interface_or_address)
scenario(addressing works_with_and_without_ipv6)
scenario(rendezvous waits_for_the_stores_name_to_resolve)
scenario(rendezvous ignores_the_store_file_of_a_killed_run)
scenario(rendezvous restarts_on_torchruns_store)
scenario(rendezvous starts_32_workers)
# Its thousands of threads would starve a neighbour. As the first test it has none to wait for.
set_tests_properties(startup.starts_32_workers PROPERTIES RUN_SERIAL ON COST 1000)
scenario(heartbeats keeps_a_peer_through_a_long_transfer)
scenario(authentication needs_a_token_beyond_loopback)
scenario(launchers takes_sruns_variables)
scenario(launchers example_spawns_in_a_slurm_shell)
scenario(examples example_reads_flags_as_typed)
scenario(launchers ssh_script_starts_every_rank)
scenario(launchers scripts_give_their_ranks_exit_code)
scenario(launchers cartpole_under_torchrun)
scenario(launchers cartpole_under_mpirun)
foreach(example IN ITEMS rl_cartpole rnn_model_parallel pipeline_parallel)
  scenario(examples example_on_three_hosts ${example})
endforeach()
if(TENSORCALL_WITH_TENSORPIPE)
  scenario(addressing obeys_a_port_range)
  scenario(fallbacks falls_back_when_memory_cannot_be_read)
  scenario(fallbacks falls_back_when_one_build_lacks_tensorpipe)
endif()
