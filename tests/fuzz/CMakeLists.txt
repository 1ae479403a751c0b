tensorcall_add_test(fuzz_replay_tests
  SOURCES codecs.cpp frames.cpp hello.cpp records.cpp replay_test.cpp safetensors.cpp NO_TORCH)
target_compile_definitions(fuzz_replay_tests PRIVATE
  "FINDINGS_FOLDER=\"${CMAKE_CURRENT_SOURCE_DIR}/findings\"")

option(TENSORCALL_BUILD_FUZZER "Build the libFuzzer program, which needs Clang" OFF)
if(NOT TENSORCALL_BUILD_FUZZER)
  return()
endif()

# It does not link the library, so that only what reads others' bytes is compiled a second time.
file(GLOB under_test CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/wire/*.cpp")
foreach(name IN ITEMS bulk/buffer_pool bulk/manifest connection/connection
    connection/event_loop connection/handshake connection/multiplexer connection/tls)
  list(APPEND under_test "${PROJECT_SOURCE_DIR}/transport/${name}.cpp")
endforeach()
file(GLOB base CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/base/*.cpp")
file(GLOB files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/train/files/*.cpp")
set(targets codecs.cpp frames.cpp hello.cpp libfuzzer_main.cpp records.cpp safetensors.cpp)
add_executable(fuzzer ${base} ${files} ${under_test} ${targets})
foreach(group IN ITEMS base files under_test targets)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(fuzzer PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_features(fuzzer PRIVATE cxx_std_20)
target_compile_options(fuzzer PRIVATE ${sanitizers} -O1 -gline-tables-only)
target_link_options(fuzzer PRIVATE ${sanitizers})
target_include_directories(fuzzer PRIVATE "${header_root}")
target_link_libraries(fuzzer PRIVATE
  tensorcall::torch tensorcall::pfr OpenSSL::Crypto tensorcall_network nlohmann_json::nlohmann_json)
