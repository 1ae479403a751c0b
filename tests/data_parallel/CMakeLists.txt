tensorcall_add_test(data_parallel_test
  SOURCES change_test.cpp context_test.cpp failure_test.cpp host_sum_test.cpp join_test.cpp
    mpi_test.cpp training_test.cpp
  LIBRARIES tensorcall_test_support OWN_MAIN)
add_dependencies(data_parallel_test tensorcall_collectives)

# It is a program of its own, because the simulated device becomes the whole process's accelerator.
tensorcall_add_test(data_parallel_device_test SOURCES device_test.cpp
  LIBRARIES tensorcall_test_support tensorcall_late_device OWN_MAIN)

if(TARGET tensorcall_mpi AND MPIEXEC_EXECUTABLE)
  set(job "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 3 $<TARGET_FILE:data_parallel_test>)
  add_test(NAME data_parallel.mpi COMMAND ${job} "[mpi]")
  # Rank 0 cannot finalize MPI afterwards, so mpirun reports a failure. Its own report decides.
  add_test(NAME data_parallel.mpi_timeout COMMAND ${job} "[mpi_timeout]" --colour-mode none)
  set_tests_properties(data_parallel.mpi_timeout PROPERTIES
    PASS_REGULAR_EXPRESSION "All tests passed \\(4 assertions" FAIL_REGULAR_EXPRESSION "FAILED")
  set_tests_properties(data_parallel.mpi data_parallel.mpi_timeout PROPERTIES
    ENVIRONMENT "${TENSORCALL_MPI_TEST_ENVIRONMENT}" LABELS "mpi;data_parallel;replica_errors" TIMEOUT 120)
endif()
