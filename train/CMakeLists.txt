target_sources(tensorcall PRIVATE
  bucket.cpp
  checkpoint.cpp
  data_parallel.cpp
  functions.cpp
  module_device.cpp
  optimizer.cpp
  optimizer_shard.cpp
  optimizer_types.cpp
  pipeline.cpp
  placement.cpp
  reducer.cpp
  remote_module.cpp
  replica_group.cpp
  replica_state.cpp
  schedules.cpp
  step_lock.cpp
  whole_file.cpp)
