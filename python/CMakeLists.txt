# The Python package. The target tensorcall_python leaves it in this build folder, ready to import,
# and pip installs the component "python". TensorcallPython.cmake has found Python and its torch.

if(NOT TENSORCALL_PYTHON_TORCH_VERSION MATCHES "^${TensorcallTorch_VERSION}([^0-9]|$)")
  message(FATAL_ERROR
    "${Python_EXECUTABLE} has torch ${TENSORCALL_PYTHON_TORCH_VERSION}, and the library is built "
    "with libtorch ${TensorcallTorch_VERSION} from ${TensorcallTorch_ROOT_DIR}. They must be the same.")
endif()

set(package "${CMAKE_CURRENT_BINARY_DIR}/tensorcall")
file(CONFIGURE OUTPUT "${package}/_build.py" CONTENT [[
VERSION = "@PROJECT_VERSION@"
TORCH_VERSION = "@TENSORCALL_PYTHON_TORCH_VERSION@"
]])
# With links, a change to a Python file needs no build.
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/tensorcall"
  tensorcall/*.py tensorcall/*.pyi tensorcall/py.typed)
foreach(entry IN LISTS entries ITEMS _startup _typed rpc)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/tensorcall/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()

set(sources autograd batching calls coordination futures gil module pipeline tools typed values worker)
list(TRANSFORM sources REPLACE ".+" "native/\\0.cpp")
Python_add_library(tensorcall_python MODULE WITH_SOABI
  ${sources} native/torch_bridge.cpp "${PROJECT_SOURCE_DIR}/tools/status_text.cpp")
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP native)
set_target_properties(tensorcall_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY "${package}"
  CXX_VISIBILITY_PRESET hidden
  UNITY_BUILD ON
  UNITY_BUILD_MODE GROUP
  INSTALL_RPATH "$ORIGIN")
# The pybind11 that torch was built with lies beside its headers, in a wheel and in conda's prefix.
target_include_directories(tensorcall_python SYSTEM PRIVATE "${TENSORCALL_PYTHON_TORCH_ROOT}/include")
target_link_libraries(tensorcall_python PRIVATE
  tensorcall "${TENSORCALL_PYTHON_TORCH_PACKAGE}/lib/libtorch_python.so")
tensorcall_enable_warnings(tensorcall_python)

if(SKBUILD)
  # A wheel has no links, so each name of a versioned library would be a copy.
  set_property(TARGET tensorcall PROPERTY VERSION)
  set_property(TARGET tensorcall PROPERTY SOVERSION)
  install(TARGETS tensorcall tensorcall_python LIBRARY DESTINATION tensorcall COMPONENT python)
  install(FILES "${package}/_build.py" DESTINATION tensorcall COMPONENT python)
endif()

if(TENSORCALL_BUILD_TESTS)
  add_test(NAME python.package COMMAND Python::Interpreter -m pytest)
  add_test(NAME python.torch_suite COMMAND Python::Interpreter python/tests/torch_suite.py --quick)
  set_tests_properties(python.package python.torch_suite PROPERTIES
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" ENVIRONMENT "PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR}"
    LABELS python TIMEOUT 1200 COST 1200)
endif()
