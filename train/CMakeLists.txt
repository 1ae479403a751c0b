# Each folder uses only those before it.
target_sources(tensorcall PRIVATE
  files/output_file.cpp
  files/safetensors.cpp
  files/safetensors_format.cpp
  checkpoint/checkpoint.cpp
  modules/module_device.cpp
  modules/placement.cpp
  optim/libtorch_optimizers.cpp
  optim/optimizer_shard.cpp
  optim/optimizer_types.cpp
  optim/schedules.cpp
  optim/user_optimizers.cpp
  ddp/bucket.cpp
  ddp/reducer.cpp
  ddp/replica.cpp
  ddp/replica_group.cpp
  ddp/replica_state.cpp
  data_parallel.cpp
  functions.cpp
  optimizer.cpp
  pipeline.cpp
  remote_module.cpp
  step_lock.cpp)
