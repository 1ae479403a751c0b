# MuJoCo's own CMake package also asks for OpenGL, which only its viewer needs.
find_path(MUJOCO_INCLUDE_DIR mujoco/mujoco.h)
find_library(MUJOCO_LIBRARY mujoco)
if(NOT (MUJOCO_INCLUDE_DIR AND MUJOCO_LIBRARY AND TENSORCALL_WITH_TENSORPIPE))
  message(STATUS "Leaving out the example impala, which needs MuJoCo and the TensorPipe backend")
  return()
endif()

# The default model is compiled in, so that the program runs from any folder.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unicycle.xml)
file(READ unicycle.xml unicycle)
file(CONFIGURE OUTPUT generated/unicycle.inc CONTENT "R\"xml(@unicycle@)xml\"\n" @ONLY)

# Everything but the remote calls, so that the tests can link it too.
add_library(impala_parts STATIC
  network.cpp
  player.cpp
  ppo.cpp
  progress.cpp
  simulator.cpp
  tensor_file.cpp)
target_include_directories(impala_parts PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_include_directories(impala_parts SYSTEM PRIVATE "${MUJOCO_INCLUDE_DIR}")
target_link_libraries(impala_parts PUBLIC examples_common "${MUJOCO_LIBRARY}")
set_target_properties(impala_parts PROPERTIES UNITY_BUILD ON)
tensorcall_enable_warnings(impala_parts)

tensorcall_add_program(impala SOURCES main.cpp LIBRARIES impala_parts)
