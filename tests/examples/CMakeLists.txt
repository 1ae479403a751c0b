if(NOT TENSORCALL_BUILD_EXAMPLES)
  return()
endif()

# Links the examples' code as objects. Their targets would bring the library itself along, which
# must not meet the variant that tests use.
function(link_examples test)
  foreach(library IN LISTS ARGN ITEMS examples_common)
    target_sources(${test} PRIVATE $<TARGET_OBJECTS:${library}>)
  endforeach()
  target_include_directories(${test} PRIVATE "${PROJECT_SOURCE_DIR}/examples")
endfunction()

tensorcall_add_test(examples_test
  SOURCES cartpole_test.cpp elastic_test.cpp programs_test.cpp
  LIBRARIES tensorcall_test_programs TIMEOUT 300)
link_examples(examples_test cartpole)
target_compile_definitions(examples_test PRIVATE
  DATA_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/data"
  HELLO_PROGRAM="$<TARGET_FILE:hello>"
  CARTPOLE_PROGRAM="$<TARGET_FILE:rl_cartpole>")
add_dependencies(examples_test hello rl_cartpole)

tensorcall_add_test(training_examples_test
  SOURCES corpus_test.cpp gpt2_test.cpp parameter_server_test.cpp pipeline_test.cpp rnn_test.cpp
  LIBRARIES tensorcall_test_programs tensorcall_test_support "${PCRE2_LIBRARY}" OWN_MAIN
  TIMEOUT 300)
link_examples(training_examples_test gpt2_text rnn_corpus)
target_compile_definitions(training_examples_test PRIVATE
  DATA_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/data"
  GPT2_PROGRAM="$<TARGET_FILE:gpt2_pipeline>"
  PIPELINE_PROGRAM="$<TARGET_FILE:pipeline_parallel>"
  RNN_PROGRAM="$<TARGET_FILE:rnn_model_parallel>"
  SERVER_PROGRAM="$<TARGET_FILE:parameter_server>")
add_dependencies(training_examples_test
  gpt2_pipeline parameter_server pipeline_parallel rnn_model_parallel)

find_package(ZLIB REQUIRED)
tensorcall_add_test(data_parallel_examples_test
  SOURCES apex_test.cpp hybrid_test.cpp mnist_test.cpp
  LIBRARIES tensorcall_test_programs ZLIB::ZLIB TIMEOUT 300)
link_examples(data_parallel_examples_test apex cartpole mnist_data)
target_compile_definitions(data_parallel_examples_test PRIVATE
  APEX_PROGRAM="$<TARGET_FILE:apex_dqn>"
  HYBRID_PROGRAM="$<TARGET_FILE:hybrid_parallel>"
  MNIST_PROGRAM="$<TARGET_FILE:dist_mnist>")
add_dependencies(data_parallel_examples_test apex_dqn dist_mnist hybrid_parallel)
if(TARGET tensorcall_mpi AND MPIEXEC_EXECUTABLE)
  list(JOIN TENSORCALL_MPI_TEST_ENVIRONMENT "\",\"" mpi_settings)
  target_compile_definitions(data_parallel_examples_test PRIVATE
    MPIEXEC_PROGRAM="${MPIEXEC_EXECUTABLE}" MPI_SETTINGS="${mpi_settings}")
endif()

if(TARGET impala)
  tensorcall_add_test(impala_test
    SOURCES impala_parts_test.cpp impala_runs_test.cpp
    LIBRARIES tensorcall_test_programs "${MUJOCO_LIBRARY}" TIMEOUT 300)
  link_examples(impala_test impala_parts)
  target_compile_definitions(impala_test PRIVATE
    IMPALA_PROGRAM="$<TARGET_FILE:impala>" SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
  add_dependencies(impala_test impala)
  if(TARGET tensorcall_python)
    target_compile_definitions(impala_test PRIVATE
      PYTHON_PROGRAM="${Python_EXECUTABLE}" PACKAGE_FOLDER="${PROJECT_BINARY_DIR}/python")
    add_dependencies(impala_test tensorcall_python)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import gymnasium.envs.mujoco"
      RESULT_VARIABLE lacks_gymnasium OUTPUT_QUIET ERROR_QUIET)
    if(lacks_gymnasium)
      message(STATUS "Leaving out the tests of impala that need gymnasium[mujoco]")
    else()
      target_compile_definitions(impala_test PRIVATE PYTHON_HAS_GYMNASIUM)
    endif()
  endif()
endif()

tensorcall_add_test(device_examples_test
  SOURCES device_test.cpp LIBRARIES tensorcall_test_programs NO_TORCH TIMEOUT 300)
target_compile_definitions(device_examples_test PRIVATE
  LATE_DEVICE_LIBRARY="$<TARGET_FILE:tensorcall_late_device>"
  PROGRAMS_FOLDER="$<TARGET_FILE_DIR:rl_cartpole>")
add_dependencies(device_examples_test tensorcall_late_device apex_dqn dist_mnist hybrid_parallel
  parameter_server pipeline_parallel rl_cartpole rnn_model_parallel)
if(TARGET bench_worker)
  target_compile_definitions(device_examples_test PRIVATE BENCH_WORKER="bench_worker")
  add_dependencies(device_examples_test bench_worker)
endif()
