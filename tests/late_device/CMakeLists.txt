# Shared, so that LD_PRELOAD can give the device to a program that knows nothing of it.
add_library(tensorcall_late_device SHARED
  backend.cpp fallback.cpp layers.cpp memory.cpp streams.cpp tensors.cpp)
target_link_libraries(tensorcall_late_device PUBLIC tensorcall::torch)
target_include_directories(tensorcall_late_device PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
target_compile_features(tensorcall_late_device PUBLIC cxx_std_20)
target_compile_options(tensorcall_late_device PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
set_target_properties(tensorcall_late_device PROPERTIES
  UNITY_BUILD ON VISIBILITY_INLINES_HIDDEN ON WINDOWS_EXPORT_ALL_SYMBOLS ON)
tensorcall_enable_warnings(tensorcall_late_device)

tensorcall_add_test(late_device_test SOURCES late_device_test.cpp LIBRARIES tensorcall_late_device)
