# Finds the Python for which the package is built, and the torch that it has. Under pip, the library
# is built with that torch's libtorch too.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

block(PROPAGATE TENSORCALL_PYTHON_TORCH_PACKAGE TENSORCALL_PYTHON_TORCH_ROOT
    TENSORCALL_PYTHON_TORCH_VERSION)
  # pip hides the installed packages from a build through PYTHONPATH, which -E makes Python ignore.
  foreach(flags IN ITEMS -c "-E;-c")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" ${flags}
        "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(package)
      break()
    endif()
  endforeach()
  if(NOT EXISTS "${package}/version.py")
    message(FATAL_ERROR
      "tensorcall is built against the torch that is installed, and ${Python_EXECUTABLE} has none. "
      "Install torch 2.10 or newer first. If it is there, build with --no-build-isolation.")
  endif()
  set(TENSORCALL_PYTHON_TORCH_PACKAGE "${package}")

  file(STRINGS "${package}/version.py" line REGEX "^__version__ = ")
  string(REGEX MATCH "[0-9][^'\"]*" TENSORCALL_PYTHON_TORCH_VERSION "${line}")
  # In conda's package this is a link into the prefix, which holds libtorch and its headers.
  file(REAL_PATH "${package}/share/cmake/Torch" config)
  get_filename_component(TENSORCALL_PYTHON_TORCH_ROOT "${config}/../../.." ABSOLUTE)
  if(SKBUILD)
    set(Torch_DIR "${config}" CACHE PATH "The folder that holds libtorch's TorchConfig.cmake")
  endif()
endblock()

# pip has brought two libraries of headers as Python packages, which have no files for CMake.
if(SKBUILD)
  list(APPEND CMAKE_PREFIX_PATH "${TENSORCALL_PYTHON_TORCH_ROOT}")
  find_path(TENSORCALL_PFR_INCLUDE_DIR boost/pfr/core.hpp PATH_SUFFIXES libboost_headers/include)
  find_path(TENSORCALL_JSON_INCLUDE_DIR nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include)
  if(TENSORCALL_JSON_INCLUDE_DIR)
    set(redirect "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/nlohmann_json-config")
    file(WRITE "${redirect}-version.cmake" "set(PACKAGE_VERSION_COMPATIBLE TRUE)\n")
    file(WRITE "${redirect}.cmake" [[
      add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
      target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${TENSORCALL_JSON_INCLUDE_DIR}")
    ]])
  endif()
endif()
