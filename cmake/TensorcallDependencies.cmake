# What the public headers need. Read by the build, and installed for find_package(tensorcall).

find_package(Threads REQUIRED)
find_package(TensorcallTorch REQUIRED)

# Boost.PFR is headers alone, and not every package of them has Boost's CMake files.
find_path(TENSORCALL_PFR_INCLUDE_DIR boost/pfr/core.hpp
  PATHS "${TENSORCALL_BUILT_WITH_PFR}"
  DOC "The folder that holds boost/pfr/")
if(NOT TENSORCALL_PFR_INCLUDE_DIR)
  message(FATAL_ERROR
    "tensorcall needs the Boost.PFR headers, part of Boost 1.75 and newer. Install Boost's "
    "headers (Debian 12: libboost1.81-dev; 13: libboost-dev), or set TENSORCALL_PFR_INCLUDE_DIR "
    "to the folder that holds boost/pfr/.")
endif()
if(NOT TARGET tensorcall::pfr)
  add_library(tensorcall::pfr INTERFACE IMPORTED GLOBAL)
  target_include_directories(tensorcall::pfr INTERFACE "${TENSORCALL_PFR_INCLUDE_DIR}")
endif()
