# Installs the library, its headers and the files that find_package(tensorcall) reads.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tensorcall")

# The library finds libtorch where it was at build time, wherever the prefix is moved.
set_target_properties(tensorcall PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_property(TARGET tensorcall APPEND PROPERTY INSTALL_RPATH "${TensorcallTorch_ROOT_DIR}/lib")

install(TARGETS tensorcall EXPORT tensorcall INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES tensorcall.h "${header_root}/tensorcall/version.h"
  DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/tensorcall")
install(DIRECTORY ${TENSORCALL_LAYERS} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/tensorcall"
  FILES_MATCHING PATTERN "*.h")
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/tensorcall")

install(EXPORT tensorcall NAMESPACE tensorcall:: FILE tensorcall-targets.cmake
  DESTINATION "${package_dir}")
configure_file(cmake/tensorcall-config.cmake.in package/tensorcall-config.cmake @ONLY)
write_basic_package_version_file(package/tensorcall-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/package/tensorcall-config.cmake"
  "${PROJECT_BINARY_DIR}/package/tensorcall-config-version.cmake"
  cmake/FindTensorcallTorch.cmake
  cmake/TensorcallDependencies.cmake
  DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL)
  # The archive serves one minor release of libtorch, so its name says which.
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" variant "${TensorcallTorch_VERSION}")
  if(TENSORCALL_WITH_CUDA)
    string(APPEND variant "-cuda${TensorcallTorch_CUDA_MAJOR}")
  endif()
  string(TOLOWER "libtorch${variant}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_SYSTEM_NAME)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_GENERATOR "")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
