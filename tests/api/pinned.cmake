# The flags and the environment variables that users rely on. These lists only grow.
#
# Compares the --help of each program in BIN with its list, or the variables that the sources
# of LAYERS name with theirs. The manual must mention each one.
cmake_minimum_required(VERSION 3.25)

set(programs tensorcall-run tensorcall-status tensorcall-trace apex_dqn dist_mnist gpt2_pipeline
  hybrid_parallel parameter_server pipeline_parallel rl_cartpole rnn_model_parallel)
if(EXISTS "${BIN}/impala")  # It is built only where MuJoCo is found.
  list(APPEND programs impala)
endif()

# A flag with a dash inside can also be spelled with underscores.
set(tensorcall-status details pid prometheus timeout token-file)
set(tensorcall-trace job output)
set(tensorcall-run elastic grace-period master-addr master-port nnodes no-python node-rank
  nproc-per-node prefix-output standalone threads-per-worker token-file)
set(common device seed traffic world-size)
set(apex_dqn ${common} collectives learners max-updates target)
set(dist_mnist ${common} collectives data epochs generated init-method)
set(gpt2_pipeline ${common} batch-size data dump learning-rate log-interval micro-batches model
  new-tokens no-dropout output prompt recompute save-every sequence-length steps temperature threads)
set(hybrid_parallel ${common} collectives steps)
set(impala ${common} checkpoint curve join lead log-interval max-updates model save save-every
  target)
set(parameter_server ${common} rounds)
set(pipeline_parallel ${common} micro-batches steps)
set(rl_cartpole ${common} batch curve elastic gamma graph-per-step join lead log-interval
  max-episodes min-episodes save split-policy)
set(rnn_model_parallel ${common} data epochs)

set(own_variables ADDRESS ALLOW_UNAUTHENTICATED BACKEND CUDA_GDR DEVICE_CHANNELS ENCRYPT
  HEARTBEAT_TIMEOUT INTERFACE LOG_LEVEL PIPE_EVERYTHING PORT_RANGE SAME_HOST_SHORTCUTS STATUS
  TOKEN TOKEN_FILE TRACE)
set(launchers_variables GROUP_RANK GROUP_WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR
  MASTER_PORT OMP_NUM_THREADS OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMI_RANK PMI_SIZE RANK
  SLURM_PROCID SLURM_STEP_NUM_TASKS WORLD_SIZE)

function(read_all out)
  file(GLOB_RECURSE files ${ARGN})
  foreach(file IN LISTS files)
    file(READ "${file}" text)
    string(APPEND all "${text}")
  endforeach()
  set(${out} "${all}" PARENT_SCOPE)
endfunction()

function(compare subject pinned found)
  list(REMOVE_DUPLICATES found)
  foreach(name IN LISTS pinned)
    if(NOT name IN_LIST found)
      message(SEND_ERROR "${subject} no longer has ${name}, which breaks its users")
    endif()
  endforeach()
  foreach(name IN LISTS found)
    if(NOT name IN_LIST pinned)
      message(SEND_ERROR "${subject} has ${name}: add it to ${CMAKE_CURRENT_LIST_FILE}")
    endif()
  endforeach()
endfunction()

function(require_in_manual)
  foreach(name IN LISTS ARGN)
    if(NOT manual MATCHES "${name}[^A-Za-z_-]")
      message(SEND_ERROR "The manual does not mention ${name}")
    endif()
  endforeach()
endfunction()

read_all(manual "${ROOT}/docs/*.md")

if(NOT BIN)
  set(programs "")
endif()
foreach(program IN LISTS programs)
  list(TRANSFORM ${program} PREPEND -- OUTPUT_VARIABLE flags)
  require_in_manual(${flags})
  string(REPLACE - _ underscored "${${program}}")
  list(TRANSFORM underscored PREPEND --)
  execute_process(COMMAND "${BIN}/${program}" --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "--[a-z][a-z_-]*" found "${help}")
  compare(${program} "--help;${flags};${underscored}" "${found}")
endforeach()

if(LAYERS)
  list(TRANSFORM LAYERS REPLACE ".+" "${ROOT}/\\0/*.cpp")
  read_all(sources ${LAYERS})
  list(TRANSFORM own_variables PREPEND TENSORCALL_)
  list(JOIN launchers_variables | others)
  string(REGEX MATCHALL "\"(TENSORCALL_[A-Z_]+|${others})\"" found "${sources}")
  string(REPLACE "\"" "" found "${found}")
  compare("The library" "${own_variables};${launchers_variables}" "${found}")
  require_in_manual(${own_variables} ${launchers_variables})
endif()
