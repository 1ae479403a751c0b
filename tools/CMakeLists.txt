tensorcall_add_program(tensorcall-run SOURCES run.cpp)

file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(tensorcall-run PROPERTIES
  INSTALL_RPATH "$ORIGIN/${bin_to_lib};${TensorcallTorch_ROOT_DIR}/lib")
install(TARGETS tensorcall-run)
