target_sources(tensorcall PRIVATE
  checkpoint.cpp
  functions.cpp
  optimizer.cpp
  optimizer_shard.cpp
  optimizer_types.cpp
  pipeline.cpp
  placement.cpp
  remote_module.cpp
  schedules.cpp
  step_lock.cpp
  whole_file.cpp)
