# The parts that need no other worker, so that the tests can link them too.
add_library(apex STATIC carts.cpp replay.cpp)
target_link_libraries(apex PUBLIC cartpole)
set_target_properties(apex PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(apex)

tensorcall_add_program(apex_dqn SOURCES main.cpp LIBRARIES apex TORCH_PCH)
