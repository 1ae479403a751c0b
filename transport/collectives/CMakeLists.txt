# The optional sources of collectives. See collectives.h.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3 QUIET COMPONENTS CXX)
cmake_dependent_option(TENSORCALL_WITH_MPI "Build collectives over MPI" ON MPI_CXX_FOUND OFF)

set(missing ${TENSORCALL_MISSING_CUDA_HEADERS})
if(TENSORCALL_WITH_CUDA)
  # A wheel keeps its NCCL in a package beside it.
  find_path(TENSORCALL_NCCL_INCLUDE_DIR nccl.h
    HINTS "${TensorcallTorch_ROOT_DIR}/include" "${TensorcallTorch_ROOT_DIR}/../nvidia/nccl/include"
    DOC "The folder that holds nccl.h, of the NCCL that libtorch was built with")
  if(NOT TENSORCALL_NCCL_INCLUDE_DIR)
    list(APPEND missing "nccl.h (TENSORCALL_NCCL_INCLUDE_DIR)")
  endif()
endif()
list(JOIN missing ", " missing)
set(lack "NCCL needs headers that were not found. Name the folder of each: ${missing}.")
if(TENSORCALL_WITH_NCCL AND NOT TENSORCALL_WITH_CUDA)
  message(FATAL_ERROR "TENSORCALL_WITH_NCCL is on, but TENSORCALL_WITH_CUDA is not.")
elseif(TENSORCALL_WITH_NCCL AND missing)
  message(FATAL_ERROR "TENSORCALL_WITH_NCCL is on, but ${lack}")
elseif(missing AND NOT DEFINED TENSORCALL_WITH_NCCL)
  message(WARNING "tensorcall is built without NCCL. ${lack} "
    "Or set TENSORCALL_WITH_NCCL=OFF, to do without this warning.")
endif()
cmake_dependent_option(TENSORCALL_WITH_NCCL "Build collectives over NCCL" ON
  "TENSORCALL_WITH_CUDA;NOT missing" OFF)
message(STATUS "tensorcall: MPI ${TENSORCALL_WITH_MPI}, NCCL ${TENSORCALL_WITH_NCCL}")

# Builds the plug-ins that are switched on. A program that may ask for one depends on this.
add_custom_target(tensorcall_collectives)

foreach(name IN ITEMS mpi nccl)
  string(TOUPPER ${name} NAME)
  set(file "")
  if(TENSORCALL_WITH_${NAME})
    set(plugin tensorcall_${name})
    add_library(${plugin} MODULE ${name}.cpp)
    target_link_libraries(${plugin} PRIVATE tensorcall)
    set_target_properties(${plugin} PROPERTIES
      OUTPUT_NAME ${plugin}-${PROJECT_VERSION}
      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
      INSTALL_RPATH "$ORIGIN;${TensorcallTorch_ROOT_DIR}/lib"
      INSTALL_RPATH_USE_LINK_PATH ON)
    tensorcall_enable_warnings(${plugin})
    install(TARGETS ${plugin} DESTINATION "${CMAKE_INSTALL_LIBDIR}")
    add_dependencies(tensorcall_collectives ${plugin})
    set(file "${CMAKE_SHARED_MODULE_PREFIX}${plugin}-${PROJECT_VERSION}${CMAKE_SHARED_MODULE_SUFFIX}")
  endif()
  set(${NAME}_PLUGIN "${file}")
endforeach()

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/include/tensorcall_plugins.h" CONTENT [[
#define TENSORCALL_MPI_PLUGIN "@MPI_PLUGIN@"
#define TENSORCALL_NCCL_PLUGIN "@NCCL_PLUGIN@"
]])
target_link_libraries(tensorcall PRIVATE ${CMAKE_DL_LIBS})
set_property(TARGET tensorcall APPEND PROPERTY BUILD_RPATH "$ORIGIN")
set_property(TARGET tensorcall APPEND PROPERTY INSTALL_RPATH "$ORIGIN")

if(TENSORCALL_WITH_MPI)
  target_link_libraries(tensorcall_mpi PRIVATE MPI::MPI_CXX)
endif()
if(TENSORCALL_WITH_NCCL)
  target_compile_definitions(tensorcall_nccl PRIVATE USE_DISTRIBUTED USE_C10D_NCCL)
  target_include_directories(tensorcall_nccl SYSTEM PRIVATE "${TENSORCALL_NCCL_INCLUDE_DIR}")
  target_link_libraries(tensorcall_nccl PRIVATE tensorcall::torch_cuda)
endif()
