# Installs the library, its public headers, the tools and the files that find_package(tensorcall) reads.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tensorcall")

# The library finds libtorch where it was at build time, wherever the prefix is moved.
# INSTALL_RPATH_USE_LINK_PATH alone would leave out one inside the checkout.
set(torch_rpath "${TensorcallTorch_ROOT_DIR}/lib")
if(TensorcallTorch_CUDA_MAJOR AND TENSORCALL_CUDA_RUNTIME)
  cmake_path(GET TENSORCALL_CUDA_RUNTIME PARENT_PATH folder)
  list(APPEND torch_rpath "${folder}")
endif()
set_target_properties(tensorcall PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_property(TARGET tensorcall APPEND PROPERTY INSTALL_RPATH ${torch_rpath})

install(TARGETS tensorcall EXPORT tensorcall INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES "${header_root}/tensorcall/version.h" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/tensorcall")
tensorcall_public_headers(public_headers)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${public_headers})
foreach(header IN LISTS public_headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/tensorcall/${folder}")
endforeach()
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

# Installs every program that tools/ has declared. The target tensorcall_tools builds them.
function(tensorcall_install_tools)
  add_custom_target(tensorcall_tools)
  file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  get_directory_property(targets DIRECTORY tools BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "EXECUTABLE")
      set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib};${torch_rpath}")
      install(TARGETS ${target})
      add_dependencies(tensorcall_tools ${target})
    endif()
  endforeach()
endfunction()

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
