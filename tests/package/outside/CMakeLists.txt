# A user's project. scripts/install_routes.sh copies it out of the checkout, with the RL example.
cmake_minimum_required(VERSION 3.25)
project(outside CXX)

if(TENSORCALL_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(tensorcall GIT_REPOSITORY "${TENSORCALL_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(tensorcall)
else()
  find_package(tensorcall REQUIRED)
endif()
find_package(CLI11 REQUIRED)  # For the example's flags.

file(GLOB sources rl_cartpole/*.cpp common/*.cpp)
add_executable(cartpole ${sources})
target_include_directories(cartpole PRIVATE .)
target_link_libraries(cartpole PRIVATE tensorcall::tensorcall CLI11::CLI11)
set_target_properties(cartpole PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # Saves a minute.

add_executable(mixed mixed.cpp)
target_link_libraries(mixed PRIVATE tensorcall::tensorcall)
