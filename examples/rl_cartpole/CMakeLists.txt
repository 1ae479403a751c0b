# Everything but the remote calls, so that the tests can link it too.
add_library(cartpole STATIC
  curve.cpp
  environment.cpp
  flags.cpp
  policy.cpp
  progress.cpp
  reinforce.cpp)
target_link_libraries(cartpole PUBLIC examples_common)
set_target_properties(cartpole PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(cartpole)

tensorcall_add_program(rl_cartpole SOURCES elastic.cpp main.cpp split_policy.cpp LIBRARIES cartpole)
