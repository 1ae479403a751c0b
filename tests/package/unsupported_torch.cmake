# Configures tensorcall against small stand-ins for a libtorch that will not do, and reads the errors.
cmake_minimum_required(VERSION 3.25)

set(demangle [[
  #include <string>
  namespace c10 { std::string demangle(const char* name) { return name; } }
]])
set(c10d [[extern "C" { char _ZTVN4c10d8TCPStoreE, _ZTVN4c10d16ProcessGroupGlooE; }]])

# make_torch(<name> <version> <source of libc10> [<compiler flag>...])
function(make_torch name version source)
  set(root "${SCRATCH}/${name}")
  file(WRITE "${root}/share/cmake/Torch/TorchConfig.cmake" "")
  file(WRITE "${root}/share/cmake/Torch/TorchConfigVersion.cmake" "set(PACKAGE_VERSION ${version})")
  file(WRITE "${root}/lib/c10.cpp" "${source}")
  execute_process(COMMAND "${COMPILER}" -shared -fPIC ${ARGN} c10.cpp -o libc10.so
    WORKING_DIRECTORY "${root}/lib" COMMAND_ERROR_IS_FATAL ANY)
  foreach(library IN ITEMS torch torch_cpu)
    file(COPY_FILE "${root}/lib/libc10.so" "${root}/lib/lib${library}.so")
  endforeach()
endfunction()

# expect_error(<name> <pattern> [<CMake argument>...])
function(expect_error name pattern)
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${SOURCE_DIR}" -B "${SCRATCH}/build" --fresh
    -G "${GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${MAKE_PROGRAM}" "-DCMAKE_CXX_COMPILER=${COMPILER}"
    "-DCMAKE_PREFIX_PATH=${SCRATCH}/${name}" -DCMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH=OFF
    -DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF ${ARGN}
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE error)
  string(REGEX REPLACE "[ \n]+" " " error "${error}")
  if(NOT failed OR NOT error MATCHES "${pattern}")
    message(SEND_ERROR "${name}: expected an error with '${pattern}', and got: ${error}")
  endif()
endfunction()

file(REMOVE_RECURSE "${SCRATCH}")
unset(ENV{Torch_DIR})
unset(ENV{Torch_ROOT})

expect_error(missing "libtorch 2.10 or newer, and found none.*CMAKE_PREFIX_PATH")

make_torch(old 2.9.1 "${demangle}${c10d}")
expect_error(old "libtorch 2.10 or newer, and the one in .*/old is version 2.9.1")

make_torch(old_abi 2.10.0 "${demangle}${c10d}" -D_GLIBCXX_USE_CXX11_ABI=0)
expect_error(old_abi "/old_abi was built with the old C[+][+] ABI")

make_torch(no_c10d 2.10.0 "${demangle}")
expect_error(no_c10d "/no_c10d has no c10d.*USE_DISTRIBUTED=1")

make_torch(sound 2.10.0 "${demangle}${c10d}")
expect_error(sound "cxx11 ABI, and this project is not" -DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=0)
expect_error(sound "Boost.PFR")  # So this libtorch passes.

file(REMOVE "${SCRATCH}/sound/lib/libtorch_cpu.so")
expect_error(sound "has no library torch_cpu")

file(REMOVE_RECURSE "${SCRATCH}")
